"""What programs and their saved files rely on, from one release to the next."""

import pickle

import names
import programs
import pytest

import embtier


def test_the_names_of_the_last_release_are_kept():
    assert names.breaks("embtier") == []


def test_the_flags_and_json_fields_of_the_last_release_are_kept(tmp_path):
    assert programs.breaks(tmp_path) == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=(1, 2), *, c=3, d=4)", True),
        ("f(a, b=(1, 2), e=5, *, d=4, c=3, g=6, **more)", True),
        ("f(a, b=(1, 2), c=3, *, d=4)", True),
        ("f(x, b=(1, 2), *, c=3, d=4)", False),
        ("f(a, e=5, b=(1, 2), *, c=3, d=4)", False),
        ("f(a, *, b=(1, 2), c=3, d=4)", False),
        ("f(a, b=(1, 7), *, c=3, d=4)", False),
        ("f(a, b=(1, 2), *, c=3)", False),
        ("f(a, b=(1, 2), *, c=3, d=4, e)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, is_kept):
    assert names.keeps("f(a, b=(1, 2), *, c=3, d=4)", new) == is_kept


def test_pickles_name_no_private_module():
    damage = embtier.Damage("file", None, "cause", (1,), 0)
    for value in embtier.Ftrl(learning_rate=0.5), embtier.Uniform(0, 1), damage:
        assert b"embtier._" not in pickle.dumps(value)
        assert pickle.loads(pickle.dumps(value)) == value


def test_initializers_keep_the_texts_that_saved_models_hold():
    """A PyTorch state dict and a Keras file load only into a table whose text is the same."""
    kinds = embtier.Constant, embtier.Uniform, embtier.Normal, embtier.TruncatedNormal
    assert [repr(kind()) for kind in kinds] == [
        "Constant(value=0.0)",
        "Uniform(low=-0.05, high=0.05)",
        "Normal(mean=0.0, std=0.01)",
        "TruncatedNormal(mean=0.0, std=0.01)",
    ]
