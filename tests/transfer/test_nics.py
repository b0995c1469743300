"""Which RDMA ports are taken, and what the doctor says of them, on a made-up host."""

import pytest

from baton.core.settings import Device
from baton_cli.doctor import host as doctor
from baton_cli.doctor.report import Severity
from transfer import nics
from transfer.errors import TransferError
from transfer.transport import TransportConfig

GPU = "0000:9b:00.0"
FAR, NEAR, NEAREST = "root0/switch0", "root1/switch1", "root1/switch2"


class Host:
    def __init__(self, folder):
        self.sysfs, self.device_files = folder / "sys", folder / "dev"
        self.device_files.mkdir()
        self._count = 0
        self._link(f"bus/pci/devices/{GPU}", f"devices/{NEAREST}/gpu")

    def add(
        self,
        name,
        switch,
        *,
        state="4: ACTIVE",
        layer="InfiniBand",
        rate=400,
        driver="mlx5_core",
        is_given=True,
    ):
        verbs, self._count = f"uverbs{self._count}", self._count + 1
        self._link(f"class/infiniband/{name}/device", f"devices/{switch}/{name}")
        self._link(f"devices/{switch}/{name}/driver", f"bus/pci/drivers/{driver}")
        port = f"class/infiniband/{name}/ports/1"
        for path, text in {
            f"{port}/state": state,
            f"{port}/link_layer": layer,
            f"{port}/rate": f"{rate} Gb/sec (4X NDR)",
            f"class/infiniband_verbs/{verbs}/ibdev": name,
        }.items():
            (self.sysfs / path).parent.mkdir(parents=True, exist_ok=True)
            (self.sysfs / path).write_text(f"{text}\n")
        if is_given:
            (self.device_files / verbs).touch()

    def choose(self, wanted=None, gpu=None):
        return nics.choose(wanted, gpu, self.sysfs)

    def examine(self):
        return doctor.rdma(TransportConfig(Device.CPU, ""), self.sysfs)

    def _link(self, link, target):
        (self.sysfs / target).mkdir(parents=True, exist_ok=True)
        (self.sysfs / link).parent.mkdir(parents=True, exist_ok=True)
        (self.sysfs / link).symlink_to(self.sysfs / target)


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setattr(nics, "DEVICE_FILES", host.device_files, raising=False)
    return host


def test_the_nearest_active_nic_is_the_default(host):
    host.add("mlx5_0", FAR)
    host.add("mlx5_1", NEAR)
    host.add("mlx5_2", NEAREST, state="1: DOWN")
    assert host.choose(gpu=GPU) == ["mlx5_1:1"]
    assert host.choose() == ["mlx5_0:1", "mlx5_1:1"]
    assert host.choose("mlx5_1:1, mlx5_0") == ["mlx5_1:1", "mlx5_0:1"]
    with pytest.raises(TransferError, match="'mlx5_2', and the active ports are mlx5_0:1, mlx5_1"):
        host.choose("mlx5_2")


def test_a_pod_takes_only_a_nic_that_it_was_given(host):
    host.add("mlx5_0", NEAREST, is_given=False)
    with pytest.raises(TransferError, match="can open none of the active RDMA ports"):
        host.choose()
    host.add("mlx5_1", FAR)
    assert host.choose(gpu=GPU) == host.choose() == ["mlx5_1:1"]
    with pytest.raises(TransferError, match="that this process can open"):
        host.choose("mlx5_0")


@pytest.mark.parametrize(("ethernet_rate", "taken"), [(25, [0]), (200, [0]), (400, [1, 2])])
def test_every_rank_takes_the_link_layer_with_the_most_bandwidth(host, ethernet_rate, taken):
    host.add("mlx5_0", FAR)
    host.add("mlx5_1", NEAREST, layer="Ethernet", rate=ethernet_rate)
    host.add("mlx5_2", NEAR, layer="Ethernet", rate=ethernet_rate)
    assert host.choose() == [f"mlx5_{number}:1" for number in taken]
    assert host.choose(gpu=GPU) == [f"mlx5_{taken[0]}:1"]


def test_a_nic_that_nixl_can_drive_comes_first_whatever_its_name(host):
    host.add("irdma0", NEAREST, layer="Ethernet", driver="ice")
    assert host.choose(gpu=GPU) == ["irdma0:1"]
    host.add("rocep12s0", FAR, layer="Ethernet")
    assert host.choose(gpu=GPU) == host.choose() == ["rocep12s0:1"]


@pytest.mark.parametrize(
    ("nic", "remedy"),
    [
        ({"driver": "bnxt_en"}, "drives only mlx5 NICs. With it, nic0:1 cannot be used"),
        ({"is_given": False}, "--device /dev/infiniband"),
        ({"state": "1: DOWN"}, "cable"),
    ],
)
def test_the_doctor_says_why_a_nic_is_of_no_use(host, nic, remedy):
    host.add("nic0", NEAR, **nic)
    finding = host.examine()
    assert finding.severity is Severity.NOTE
    assert remedy in finding.remedy
