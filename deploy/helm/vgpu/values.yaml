# Who places the pods.
#   stock: kube-scheduler alone. Pods ask for the resources under `stock` below.
#   hami:  HAMi's scheduler, 2.10 or later. Pods ask for amd.com/gpu, gpumem and gpucores.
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

# The admin file of docs/placement.md, as TOML text: held_back_memory, excluded_gpus.
adminFile: ""

# Build it from deploy/Containerfile, and push it where your nodes can pull it.
image:
  repository: localhost/vgpu
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

hostPaths:
  devicePlugins: /var/lib/kubelet/device-plugins
  renderNodes: /dev/dri

plugin:
  resources:
    requests: {cpu: 10m, memory: 160Mi}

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

# The rest applies to both DaemonSets.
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
