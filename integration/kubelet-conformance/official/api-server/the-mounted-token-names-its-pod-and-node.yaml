about: A pod's token passes a TokenReview with its pod and node, its CA is the cluster's, and with the token it reads the issuer's keys.
objects:
- {kind: ServiceAccount, metadata: {name: reader}}
- kind: Pod
  spec:
    serviceAccountName: reader
    containers: [{workingDir: /var/run/secrets/kubernetes.io/serviceaccount}]
steps:
- ready: p
- {kubectl: "get configmap kube-root-ca.crt -o 'jsonpath={.data.ca\\.crt}'", match: BEGIN, save: CA}
- {exec: cat ca.crt, is: <<CA>>}
- {exec: cat namespace, is: <<NS>>}
- {exec: cat token, save: TOKEN}
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", save: NODE}
- {kubectl: "get node <<NODE>> -o jsonpath={.metadata.uid}", save: NODE_UID}
- {kubectl: "get pod p -o jsonpath={.metadata.uid}", save: UID}
- kubectl: create --raw /apis/authentication.k8s.io/v1/tokenreviews -f -
  stdin: '{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": "<<TOKEN>>"}}'
  match:
  - '"authenticated":true'
  - '"username":"system:serviceaccount:<<NS>>:reader"'
  - 'pod-name":\["p"\]'
  - 'pod-uid":\["<<UID>>"\]'
  - 'node-name":\["<<NODE>>"\]'
  - 'node-uid":\["<<NODE_UID>>"\]'
- exec: >-
    for path in .well-known/openid-configuration openid/v1/jwks; do
    timeout 20 wget -qO- --header "Authorization: Bearer `cat token`" https://kubernetes.default.svc/$path; done
  match: ['"jwks_uri":', '"keys":\[\{']
  retry: true
