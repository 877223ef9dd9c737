about: The API server reaches a webhook's pod, which answers from a Secret. Busybox speaks no TLS, so the proof is the complaint about that answer.
objects:
- {kind: Service, spec: {selector: {app: hook}, ports: [{port: 8443, targetPort: 8444}]}}
- {kind: Secret, stringData: {answer: "HTTP/1.0 400 Plain\r\n\r\n"}}
- kind: Deployment
  spec:
    selector: {matchLabels: {app: hook}}
    template:
      metadata: {labels: {app: hook}}
      spec:
        volumes: [{name: v, secret: {secretName: p}}]
        containers:
        - sh: nc -ll -p 8444 -e sh -c 'cat /v/answer; cat >/dev/null'
          volumeMounts: [{name: v, mountPath: /hook.config/certificates, readOnly: true}, {name: v, mountPath: /v}]
          readinessProbe: {tcpSocket: {port: 8444}, periodSeconds: 2, timeoutSeconds: 20}
steps:
- kubectl: rollout status deployment/p
- apply:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata: {name: <<NS>>}
    webhooks:
    - name: hook.example.com
      admissionReviewVersions: [v1]
      sideEffects: None
      namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: <<NS>>}}
      rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
      clientConfig: {service: {namespace: <<NS>>, name: p, port: 8443}}
- kubectl: create configmap c --dry-run=server
  exit: 1
  stderr: hook.example.com.*server gave HTTP response to HTTPS client
  retry: true
cleanup: [delete validatingwebhookconfiguration <<NS>>]
