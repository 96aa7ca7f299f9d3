# The official Redis image, with the module copied in by an init container, and the sync. Push the
# two images of the Dockerfile, put their names below, and create the sync's settings first:
#
#   kubectl create configmap redis-quota --from-file packaging/sync.toml
#   kubectl create secret generic redis-quota --from-literal password=... --from-literal database-url=...
apiVersion: v1
kind: Service
metadata: { name: redis-quota }
spec:
  clusterIP: None
  selector: { app: redis-quota }
  ports: [{ name: redis, port: 6379 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: redis-quota }
spec:
  serviceName: redis-quota
  selector: { matchLabels: { app: redis-quota } }
  template:
    metadata: { labels: { app: redis-quota } }
    spec:
      # Makes the volume writable for the image's group. The official entry point does not change the
      # owner of a volume that has other files than its own, such as lost+found.
      securityContext: { fsGroup: 999, fsGroupChangePolicy: OnRootMismatch }
      initContainers:
        - name: module
          image: registry.example.com/redis-quota:0.4.0
          command: [cp, /usr/lib/redis/modules/libredis_quota.so, /etc/redis-quota/redis.conf, /module]
          volumeMounts: [{ name: module, mountPath: /module }]
      containers:
        - name: redis
          image: redis:8.8
          args: [/usr/lib/redis/modules/redis.conf, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: redis-quota, key: password } }
          volumeMounts:
            - { name: module, mountPath: /usr/lib/redis/modules }
            - { name: data, mountPath: /data }
          # While the server loads its data, it is alive but not ready.
          livenessProbe: { tcpSocket: { port: 6379 } }
          readinessProbe: { exec: { command: [sh, -c, redis-cli ping | grep -q PONG] } }
      volumes: [{ name: module, emptyDir: {} }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 10Gi } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: redis-quota-sync }
spec:
  # An old sync must stop before a newer one changes the tables.
  strategy: { type: Recreate }
  selector: { matchLabels: { app: redis-quota-sync } }
  template:
    metadata: { labels: { app: redis-quota-sync } }
    spec:
      containers:
        - name: sync
          image: registry.example.com/redis-quota-sync:0.4.0
          env:
            - name: PASSWORD
              valueFrom: { secretKeyRef: { name: redis-quota, key: password } }
            - name: REDIS_URL
              value: redis://:$(PASSWORD)@redis-quota:6379
            - name: DATABASE_URL
              valueFrom: { secretKeyRef: { name: redis-quota, key: database-url } }
          volumeMounts: [{ name: config, mountPath: /etc/redis-quota }]
          # A restart fixes nothing that /healthz reports, so it is only the readiness probe.
          startupProbe: { tcpSocket: { port: 9090 }, failureThreshold: 360 }
          livenessProbe: { tcpSocket: { port: 9090 } }
          readinessProbe: { httpGet: { path: /healthz, port: 9090 } }
      volumes: [{ name: config, configMap: { name: redis-quota } }]
