"""A rank's process."""

import shutil
import signal
from functools import partial

from baton.node.spec import RankSpec
from baton_cli.launch.child_process import ParentPipe, run_child


def main(parent: ParentPipe) -> None:
    # A rank never unwinds: Python could destroy an NCCL communicator before its graphs, and hang.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    spec = parent.receive(RankSpec)
    if not spec.rank:
        parent.clean_up = partial(shutil.rmtree, spec.node.folder, ignore_errors=True)
    parent.exit_with_parent()
    from baton.node.builder import assemble  # torch takes seconds, and by now they can be cut short

    loop, weights_digest = assemble(spec)
    parent.send(weights_digest)
    loop.run()
    parent.clean_up = lambda: None  # the next incarnation needs the folder
    parent.send(False)


if __name__ == "__main__":
    run_child(main)
