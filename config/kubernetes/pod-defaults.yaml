# A patch for every Deployment: the image, the settings, the probes and the security context.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: streamproc
          image: streamproc:0.2.0
          env:
            - { name: STREAMPROC_CONFIG, value: /etc/streamproc/streamproc.toml }
            - { name: HOME, value: /tmp }
          envFrom:
            # Secret settings, such as STREAMPROC_SECURITY_PASSWORD.
            - secretRef: { name: streamproc-environment, optional: true }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: settings, mountPath: /etc/streamproc, readOnly: true }
            - { name: temporary, mountPath: /tmp }
      volumes:
        - name: settings
          configMap: { name: streamproc }
        - name: temporary
          emptyDir: { sizeLimit: 2Gi }
