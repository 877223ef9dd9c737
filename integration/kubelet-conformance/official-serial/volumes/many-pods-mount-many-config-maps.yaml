about: Five pods on one node, each with the same fifty ConfigMap volumes, all start with every file, and are removed.
objects: [
  {<<: &map {kind: ConfigMap, data: {k: v}}, metadata: {name: c1}},
  {<<: *map, metadata: {name: c2}}, {<<: *map, metadata: {name: c3}}, {<<: *map, metadata: {name: c4}},
  {<<: *map, metadata: {name: c5}}, {<<: *map, metadata: {name: c6}}, {<<: *map, metadata: {name: c7}},
  {<<: *map, metadata: {name: c8}}, {<<: *map, metadata: {name: c9}}, {<<: *map, metadata: {name: c10}},
  {<<: *map, metadata: {name: c11}}, {<<: *map, metadata: {name: c12}}, {<<: *map, metadata: {name: c13}},
  {<<: *map, metadata: {name: c14}}, {<<: *map, metadata: {name: c15}}, {<<: *map, metadata: {name: c16}},
  {<<: *map, metadata: {name: c17}}, {<<: *map, metadata: {name: c18}}, {<<: *map, metadata: {name: c19}},
  {<<: *map, metadata: {name: c20}}, {<<: *map, metadata: {name: c21}}, {<<: *map, metadata: {name: c22}},
  {<<: *map, metadata: {name: c23}}, {<<: *map, metadata: {name: c24}}, {<<: *map, metadata: {name: c25}},
  {<<: *map, metadata: {name: c26}}, {<<: *map, metadata: {name: c27}}, {<<: *map, metadata: {name: c28}},
  {<<: *map, metadata: {name: c29}}, {<<: *map, metadata: {name: c30}}, {<<: *map, metadata: {name: c31}},
  {<<: *map, metadata: {name: c32}}, {<<: *map, metadata: {name: c33}}, {<<: *map, metadata: {name: c34}},
  {<<: *map, metadata: {name: c35}}, {<<: *map, metadata: {name: c36}}, {<<: *map, metadata: {name: c37}},
  {<<: *map, metadata: {name: c38}}, {<<: *map, metadata: {name: c39}}, {<<: *map, metadata: {name: c40}},
  {<<: *map, metadata: {name: c41}}, {<<: *map, metadata: {name: c42}}, {<<: *map, metadata: {name: c43}},
  {<<: *map, metadata: {name: c44}}, {<<: *map, metadata: {name: c45}}, {<<: *map, metadata: {name: c46}},
  {<<: *map, metadata: {name: c47}}, {<<: *map, metadata: {name: c48}}, {<<: *map, metadata: {name: c49}},
  {<<: *map, metadata: {name: c50}}]
steps:
- {kubectl: "get nodes -o jsonpath={.items[0].metadata.name}", save: NODE}
- apply:
    kind: ReplicationController
    spec:
      replicas: 5
      template:
        metadata: {labels: {app: a}}
        spec:
          nodeSelector: {kubernetes.io/hostname: <<NODE>>}
          volumes: [
            {name: c1, configMap: {name: c1}}, {name: c2, configMap: {name: c2}}, {name: c3, configMap: {name: c3}},
            {name: c4, configMap: {name: c4}}, {name: c5, configMap: {name: c5}}, {name: c6, configMap: {name: c6}},
            {name: c7, configMap: {name: c7}}, {name: c8, configMap: {name: c8}}, {name: c9, configMap: {name: c9}},
            {name: c10, configMap: {name: c10}}, {name: c11, configMap: {name: c11}}, {name: c12, configMap: {name: c12}},
            {name: c13, configMap: {name: c13}}, {name: c14, configMap: {name: c14}}, {name: c15, configMap: {name: c15}},
            {name: c16, configMap: {name: c16}}, {name: c17, configMap: {name: c17}}, {name: c18, configMap: {name: c18}},
            {name: c19, configMap: {name: c19}}, {name: c20, configMap: {name: c20}}, {name: c21, configMap: {name: c21}},
            {name: c22, configMap: {name: c22}}, {name: c23, configMap: {name: c23}}, {name: c24, configMap: {name: c24}},
            {name: c25, configMap: {name: c25}}, {name: c26, configMap: {name: c26}}, {name: c27, configMap: {name: c27}},
            {name: c28, configMap: {name: c28}}, {name: c29, configMap: {name: c29}}, {name: c30, configMap: {name: c30}},
            {name: c31, configMap: {name: c31}}, {name: c32, configMap: {name: c32}}, {name: c33, configMap: {name: c33}},
            {name: c34, configMap: {name: c34}}, {name: c35, configMap: {name: c35}}, {name: c36, configMap: {name: c36}},
            {name: c37, configMap: {name: c37}}, {name: c38, configMap: {name: c38}}, {name: c39, configMap: {name: c39}},
            {name: c40, configMap: {name: c40}}, {name: c41, configMap: {name: c41}}, {name: c42, configMap: {name: c42}},
            {name: c43, configMap: {name: c43}}, {name: c44, configMap: {name: c44}}, {name: c45, configMap: {name: c45}},
            {name: c46, configMap: {name: c46}}, {name: c47, configMap: {name: c47}}, {name: c48, configMap: {name: c48}},
            {name: c49, configMap: {name: c49}}, {name: c50, configMap: {name: c50}}]
          containers:
          - sh: cat /v/*/k | wc -c; sleep 3600
            volumeMounts: [
              {name: c1, mountPath: /v/1}, {name: c2, mountPath: /v/2}, {name: c3, mountPath: /v/3},
              {name: c4, mountPath: /v/4}, {name: c5, mountPath: /v/5}, {name: c6, mountPath: /v/6},
              {name: c7, mountPath: /v/7}, {name: c8, mountPath: /v/8}, {name: c9, mountPath: /v/9},
              {name: c10, mountPath: /v/10}, {name: c11, mountPath: /v/11}, {name: c12, mountPath: /v/12},
              {name: c13, mountPath: /v/13}, {name: c14, mountPath: /v/14}, {name: c15, mountPath: /v/15},
              {name: c16, mountPath: /v/16}, {name: c17, mountPath: /v/17}, {name: c18, mountPath: /v/18},
              {name: c19, mountPath: /v/19}, {name: c20, mountPath: /v/20}, {name: c21, mountPath: /v/21},
              {name: c22, mountPath: /v/22}, {name: c23, mountPath: /v/23}, {name: c24, mountPath: /v/24},
              {name: c25, mountPath: /v/25}, {name: c26, mountPath: /v/26}, {name: c27, mountPath: /v/27},
              {name: c28, mountPath: /v/28}, {name: c29, mountPath: /v/29}, {name: c30, mountPath: /v/30},
              {name: c31, mountPath: /v/31}, {name: c32, mountPath: /v/32}, {name: c33, mountPath: /v/33},
              {name: c34, mountPath: /v/34}, {name: c35, mountPath: /v/35}, {name: c36, mountPath: /v/36},
              {name: c37, mountPath: /v/37}, {name: c38, mountPath: /v/38}, {name: c39, mountPath: /v/39},
              {name: c40, mountPath: /v/40}, {name: c41, mountPath: /v/41}, {name: c42, mountPath: /v/42},
              {name: c43, mountPath: /v/43}, {name: c44, mountPath: /v/44}, {name: c45, mountPath: /v/45},
              {name: c46, mountPath: /v/46}, {name: c47, mountPath: /v/47}, {name: c48, mountPath: /v/48},
              {name: c49, mountPath: /v/49}, {name: c50, mountPath: /v/50}]
- {wait: {.status.readyReplicas: 5}, of: rc/p}
- {logs: -l app=a, match: '\A(50\n){5}\Z'}
- delete: rc/p
- gone: pods
