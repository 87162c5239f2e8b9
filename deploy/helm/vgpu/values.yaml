# Who places the pods.
#   stock: kube-scheduler alone. Pods ask for the resources under `stock` below.
#   hami:  HAMi's scheduler, 2.10 or later. Pods ask for amd.com/gpu, gpumem and gpucores.
#   dra:   kube-scheduler alone. Pods ask for any size, in ResourceClaims.
scheduler: stock

# The layouts file of docs/kubernetes.md. Only resources that a layout uses are offered.
stock:
  resources:
    gpu-quarter: {cores: 25}
    gpu-half: {cores: 50}
    gpu: {cores: 100}
  layouts:
    - slices: {gpu-quarter: 4}

hami:
  # The most containers on one GPU. By default, as many as it runs at once.
  slicesPerGpu: null
  # From Kubernetes 1.30, an admission policy holds the plugin's right to patch to its own node and pods.
  admissionPolicy: true

# The most that a pod's annotations, or a claim's parameters, may ask for. See docs/elastic.md for the words.
elastic:
  maxMemory: 100% # of a GPU, or a size. 0 allows no loans of memory
  maxCores: 100 # percent. 0 allows no loans of CUs
  lend: [cores, memory]
  bestEffort: true
  maxPriority: normal # or high

# The admin file of docs/placement.md, as TOML text: held_back_memory, excluded_gpus.
adminFile: ""

# Build it from deploy/Containerfile, and push it where your nodes can pull it.
image:
  repository: localhost/vgpu
  tag: "" # the chart's appVersion
  digest: "" # sha256:..., which decides whatever the tag says
  pullPolicy: IfNotPresent
imagePullSecrets: []

hostPaths:
  devicePlugins: /var/lib/kubelet/device-plugins
  renderNodes: /dev/dri
  kubelet: /var/lib/kubelet # its --root-dir, for scheduler=hami or dra
  cdi: /var/run/cdi # where the container runtime looks for CDI specs, for scheduler=dra

# Each DaemonSet's block also takes podAnnotations, podLabels, startupProbe, readinessProbe and livenessProbe.
# A probe is {enabled: false}, or timings such as {periodSeconds: 30}.
plugin:
  resources:
    requests: {cpu: 10m, memory: 160Mi}

# The driver of docs/dra.md, which takes the plugin's place.
dra:
  deviceClass: true # make the DeviceClass gpu.amd.com. Only one release in a cluster can
  resources:
    requests: {cpu: 10m, memory: 160Mi}

# Decides the loans. It stands by on a node whose host runs an agent.
agent:
  enabled: true
  grace: 10s # from SIGTERM to SIGKILL, for a borrower whose memory is recalled
  resources:
    # On a busy node, the request for CPU decides how soon a waking owner gets its CUs back.
    requests: {cpu: 100m, memory: 64Mi}

vgpud:
  enabled: true
  port: 9394
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Closes every connection but these.
networkPolicy:
  enabled: false
  # Who may reach vgpud, as NetworkPolicy peers. With none, nobody may.
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where the driver finds the API server, as peers. With none, any address on these ports.
  apiServer: []
  apiServerPorts: [443, 6443]

nameOverride: ""
fullnameOverride: ""
commonLabels: {}

# The rest applies to every DaemonSet.
podAnnotations: {}
podLabels: {}
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 1}
nodeSelector:
  kubernetes.io/os: linux
  kubernetes.io/arch: amd64
tolerations:
  - {key: amd.com/gpu, operator: Exists}
affinity: {}
priorityClassName: system-node-critical
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
