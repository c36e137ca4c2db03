from paceline_engine.tree import ROOT, Tree, depths

TREE = Tree((10, 11, 12, 12, 13), (ROOT, ROOT, 0, 1, 3), (0.1, 0.2, 0.3, 0.4, 0.5))


def test_a_walk_follows_tokens_until_they_leave_the_tree():
    assert TREE.walk([11, 12, 13, 14]) == [1, 3, 4]
    assert TREE.walk([10, 12, 13]) == [0, 2]
    assert TREE.walk([12, 10]) == Tree().walk([10]) == []


def test_selecting_renumbers_nodes_and_drops_orphans():
    assert TREE.select([1, 2, 3]) == Tree((11, 12), (ROOT, 0), (0.2, 0.4))


def test_committed_tokens_leave_the_subtree_under_them():
    assert TREE.after([]) == TREE
    assert TREE.after([11]) == Tree((12, 13), (ROOT, 0), (0.4, 0.5))
    assert TREE.after([11, 99]) == TREE.after([10, 12]) == Tree()


def test_depth_counts_from_the_root():
    assert depths(TREE.parents) == [1, 1, 2, 2, 3]
