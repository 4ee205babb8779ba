# Three nodes on Kafka, with tokens and TLS. Build the image from the Dockerfile, and make two secrets:
#   kubectl create secret generic weirgate-tokens --from-file=tokens.toml
#   kubectl create secret generic weirgate-tls --from-file=tls.crt --from-file=tls.key --from-file=ca.crt
# The certificate is for *.weirgate-nodes.NAMESPACE.svc, and for the name that clients use, such as weirgate.NAMESPACE.svc.
# After either secret changes, run: kubectl rollout restart statefulset weirgate
apiVersion: v1
kind: ConfigMap
metadata:
  name: weirgate
data:
  weirgate.toml: |
    kafka = "kafka:9092"
    store = "s3://bucket/weirgate"
    data = "/var/lib/weirgate"
    listen = "0.0.0.0:7420"
    tokens = "/etc/weirgate/tokens.toml"
    tls-cert = "/etc/weirgate/tls.crt"
    tls-key = "/etc/weirgate/tls.key"
    tls-ca = "/etc/weirgate/ca.crt"
    log-format = "json"
---
apiVersion: v1
kind: Service
metadata:
  name: weirgate
spec:
  selector: {app: weirgate}
  ports: [{name: api, port: 7420}]
---
apiVersion: v1
kind: Service
metadata:
  name: weirgate-nodes
spec:
  clusterIP: None
  # A node is ready only once the others have reached it.
  publishNotReadyAddresses: true
  selector: {app: weirgate}
  ports: [{name: api, port: 7420}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weirgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: weirgate}
---
# Replicas of tables are placed by their nodes' names, so the names must last.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: weirgate
spec:
  serviceName: weirgate-nodes
  replicas: 3
  selector:
    matchLabels: {app: weirgate}
  template:
    metadata:
      labels: {app: weirgate}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weirgate
          image: weirgate:0.1.0
          args: [serve, --config, /etc/weirgate/weirgate.toml]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: WEIRGATE_NODE
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: WEIRGATE_ADVERTISE
              value: $(WEIRGATE_NODE).weirgate-nodes.$(NAMESPACE).svc:7420
          # The AWS_ variables, if the pod has no identity of its own.
          envFrom: [{secretRef: {name: weirgate-s3, optional: true}}]
          ports: [{name: api, containerPort: 7420}]
          # These two routes need neither TLS nor a token.
          startupProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: api}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: api}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/weirgate, readOnly: true}
            - {name: copies, mountPath: /var/lib/weirgate}
      volumes:
        - name: settings
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: weirgate}
              - secret: {name: weirgate-tokens}
              - secret: {name: weirgate-tls}
        # Only copies of the store's files, which are fetched again if they are lost.
        - name: copies
          emptyDir: {}
