"""The pages of the manual that need Keras."""

import manual
import pytest
from keras_twins import needs_saving


@needs_saving
@pytest.mark.parametrize("page", manual.pages_for("keras"))
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(page)
