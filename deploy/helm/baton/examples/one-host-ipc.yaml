# One host with 8 GPUs. Pods cannot open each other's GPUs, so both roles run in one container.
singleHost: true
transport: ipc
model:
  name: Qwen/Qwen3-8B
  cache: {size: 100Gi, accessMode: ReadWriteOnce}
prefill: {replicas: 2}
decode: {replicas: 6}
router:
  args: [--reasoning-parser=qwen3, --tool-call-parser=hermes]
nodes:
  resources:
    requests: {cpu: "24", memory: 128Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
