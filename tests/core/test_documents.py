from rankwise.core.documents import Documents


def test_values_come_with_their_lines_and_a_fault_costs_only_its_own():
    documents = Documents('starting\n{"a": 1}\n{oops\n[{"b": 2},\n {"c": 3}]\n{"d": ')
    assert [(document.line, document.value) for document in documents] == [(2, {"a": 1}), (4, {"b": 2}), (5, {"c": 3})]
    assert [line for line, _ in documents.problems] == [3, 6]
    assert documents.problems[1][1] == "it ends early"


def test_objects_amid_text_may_stand_anywhere():
    text = "".join(f'WARNING: {{unset}}\n{node}: {{"node": {node}}} done\n' for node in range(500))
    documents = Documents(text, amid_text=True)
    assert [document.value["node"] for document in documents] == list(range(500))
    assert documents.problems == []
