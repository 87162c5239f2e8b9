# Sets each released value to a mark that can be found in the rendered manifests.
stock:
  resources: {mark-resource: {cores: 50}}
  layouts: [{nodes: [mark-layout], slices: {gpu-half: 2}}]
hami: {slicesPerGpu: 7001}
adminFile: "# mark-admin-file"
image: {repository: mark-repository, tag: mark-tag, pullPolicy: mark-pull-policy}
imagePullSecrets: [{name: mark-pull-secret}]
hostPaths: {devicePlugins: /mark-device-plugins, renderNodes: /mark-render-nodes}
plugin: {resources: {limits: {cpu: 7002}}}
vgpud: {enabled: true, port: 7003, resources: {limits: {cpu: 7004}}}
serviceMonitor: {enabled: true, interval: mark-interval, labels: {release: mark-monitor-label}}
nodeSelector: {pool: mark-node-selector}
tolerations: [{key: mark-toleration}]
affinity: {nodeAffinity: {mark-affinity: {}}}
priorityClassName: mark-priority-class
extraEnv: [{name: EXTRA, value: mark-extra-env}]
extraVolumes: [{name: extra, hostPath: {path: /mark-extra-volume}}]
extraVolumeMounts: [{name: extra, mountPath: /mark-extra-mount}]
