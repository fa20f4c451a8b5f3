"""The check that no version holds a key twice can fail. It is tried on tables that deltalake wrote."""

import pytest
from deltalake import write_deltalake

from harness.key_history import RepeatedKeyError, check_keys_unique_in_every_version
from stock import as_arrow, levels


def test_a_key_may_move_to_another_file(table):
    write_deltalake(table.location, as_arrow(levels(range(5))))
    write_deltalake(table.location, as_arrow(levels(range(3), revision=2)), mode="overwrite")

    assert check_keys_unique_in_every_version(table, ["sku"]) == 3


def test_a_repeat_is_found_though_a_later_version_mends_it(table):
    write_deltalake(table.location, as_arrow(levels(range(5))))
    write_deltalake(table.location, as_arrow(levels([4], revision=2)), mode="append")
    table.delta().delete("sku = 4 AND revision = 1")

    with pytest.raises(RepeatedKeyError, match=r"version 1 holds the key \(4,\) twice"):
        check_keys_unique_in_every_version(table, ["sku"])
