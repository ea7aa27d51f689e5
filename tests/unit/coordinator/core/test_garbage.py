import gc


def test_a_commit_leaves_no_cycle_for_the_collector(s):
    # The daemon collects seldom, and a cycle would keep a whole batch of messages until then.
    s.committed("t1", s.a)
    gc.collect()
    gc.disable()
    try:
        s.committed("t2", s.a)
        assert gc.collect() == 0
    finally:
        gc.enable()
