import asyncio

from baton_cli.children.pipes import pass_to


def test_news_of_the_parent_reaches_a_running_loop_and_is_dropped_once_it_has_closed():
    loop, heard = asyncio.new_event_loop(), []
    pass_to(loop, lambda: heard.append("in time"))
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    pass_to(loop, lambda: heard.append("too late"))
    assert heard == ["in time"]
