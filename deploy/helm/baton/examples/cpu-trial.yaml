# A small model on any cluster, such as kind or minikube: about 3 cores and 6 GiB in all.
image: {tag: cpu}
device: cpu
transport: tcp
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
router:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
nodes:
  shmSize: 256Mi
  args: [--max-model-len=2048]
  env: {OMP_NUM_THREADS: 2}  # or each node starts a thread for each of the host's cores
  resources:
    requests: {cpu: "1", memory: 2560Mi}
