from cudnn_select.table import Table


def test_it_keeps_what_is_in_use_and_no_more_than_its_capacity():
    table = Table(8)
    table.put("used", 0)
    for key in range(100):
        table.put(key, key)
        assert (table.get("used"), table.get(key)) == (0, key)
        assert len(table.held()) <= 8
    assert table.get(0) is None


def test_it_drops_nothing_until_it_is_full():
    table = Table(8)
    for key in range(8):
        table.put(key, key)
    assert [table.get(key) for key in range(8)] == list(range(8))
    table.clear()
    assert (table.held(), table.get(0)) == ([], None)
