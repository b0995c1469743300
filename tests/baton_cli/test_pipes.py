import asyncio

from baton_cli.launch.child_process import call_in_loop


def test_news_of_the_parent_reaches_a_running_loop_and_is_dropped_once_it_has_closed():
    loop, heard = asyncio.new_event_loop(), []
    call_in_loop(loop, lambda: heard.append("in time"))
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    call_in_loop(loop, lambda: heard.append("too late"))
    assert heard == ["in time"]
