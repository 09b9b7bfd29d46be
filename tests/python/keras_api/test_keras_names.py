import names


def test_the_names_of_the_last_release_are_kept():
    assert names.breaks("embtier.keras") == []
