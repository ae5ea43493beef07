from rcnn_runtime.system.tables import format_table


def test_columns_are_aligned_by_terminal_width_and_control_characters_are_escaped():
    rows = [["猫", "1", "x"], ["a\n", "200", "yz"]]
    assert format_table(rows) == ["猫   1    x", "a\\n  200  yz"]
    assert format_table(rows, align_right=True) == ["猫     1   x", "a\\n  200  yz"]
