# Two workers, so that one can fail. Their state is in Redis.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orcast-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      terminationGracePeriodSeconds: 20
      automountServiceAccountToken: false
      # Kubernetes would otherwise add ORCAST_* variables for each Service.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: orcast
          args:
            - worker
            - --config=/etc/orcast/settings.toml
            - --model=/models/live
            - --host=0.0.0.0
            - --port=8151
          envFrom:
            - secretRef: {name: orcast-environment}
          ports:
            - {name: http, containerPort: 8151}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 20, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/orcast, readOnly: true}
            - {name: model, mountPath: /models, readOnly: true}
      volumes:
        - {name: settings, configMap: {name: orcast-settings}}
        - {name: model, persistentVolumeClaim: {claimName: orcast-model, readOnly: true}}
