# Hosts with 4 GPUs each, and InfiniBand or RoCE. It needs an RDMA device plugin, LeaderWorkerSet,
# the Prometheus Operator, KEDA, and a claim named `models` that holds the checkpoint.
transport: rdma
model:
  name: /models/Llama-3.3-70B-Instruct
  servedName: llama-3.3-70b
  volume:
    persistentVolumeClaim: {claimName: models}
router:
  args: [--tool-call-parser=llama3_json]
nodes:
  rdmaResources: {rdma/hca_shared_devices_a: 1}
  resources:
    requests: {cpu: "16", memory: 128Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
prefill:
  replicas: 2
  tensorParallelSize: 4
  autoscaling: {enabled: true, maxReplicas: 8}
decode:
  replicas: 2
  tensorParallelSize: 8
  podsPerNode: 2
  gracePeriodSeconds: 120
  autoscaling: {enabled: true, maxReplicas: 6}
keda:
  prometheusUrl: http://prometheus-operated.monitoring:9090
networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
monitoring:
  serviceMonitor: {enabled: true}
