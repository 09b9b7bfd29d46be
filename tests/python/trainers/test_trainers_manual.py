"""The pages of the manual that need another project's trainer."""

import manual
import pytest


@pytest.mark.parametrize("page", manual.pages_for("trainers"))
def test_the_examples_of_a_page_run(page):
    manual.run(page)
