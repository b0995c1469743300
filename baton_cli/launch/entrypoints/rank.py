"""A rank process. It sends its weights' digest once it has loaded, and False if it stops."""

import gc
import shutil
import signal
from functools import partial

from baton.core.node import NodeInfo
from baton.engine.scheduler import Scheduler
from baton.node.peers.grants import GrantManager
from baton.node.peers.pools import PeerPools
from baton.node.role import Role
from baton.node.spec import RankSpec
from baton_cli.launch.child_process import ParentPipe, run_child
from decode_node.role import DecodeRole
from prefill_node.role import PrefillRole


def main(parent: ParentPipe) -> None:
    # A rank never unwinds: Python could destroy an NCCL communicator before its graphs, and hang.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    spec = parent.receive(RankSpec)
    if not spec.rank:
        parent.clean_up = partial(shutil.rmtree, spec.node.folder, ignore_errors=True)
    parent.exit_with_parent()
    # Importing torch takes seconds. From here on, the parent's exit can cut that short.
    gc.disable()  # the imports make little garbage, and looking for it takes a tenth of their time
    from baton.node.builder import build_rank

    gc.freeze()
    gc.enable()
    loop, weights_digest = build_rank(spec, _make_roles)
    parent.send(weights_digest)
    loop.run()
    parent.clean_up = lambda: None  # the next incarnation needs the folder
    parent.send(False)


def _make_roles(
    info: NodeInfo, scheduler: Scheduler, grants: GrantManager, pools: PeerPools
) -> list[Role]:
    return [DecodeRole(info, scheduler, grants), PrefillRole(scheduler, pools)]


if __name__ == "__main__":
    run_child(main)
