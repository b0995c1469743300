from baton.core.retry import jittered


def test_retries_spread_out_and_none_comes_early():
    delays_s = [jittered(2.0) for _ in range(1000)]
    assert 2.0 <= min(delays_s) < 2.25
    assert 2.75 < max(delays_s) <= 3.0
