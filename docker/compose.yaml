# A master, two workers and an object store, to try a cluster on one machine. See docs/clusters.md.
name: medspark

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the object store}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the object store}

x-spark: &spark
  image: medspark:latest
  environment:
    <<: *credentials
    AWS_ENDPOINT_URL: http://store:8333
    AWS_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"

x-worker: &worker
  <<: *spark
  command: spark-class org.apache.spark.deploy.worker.Worker spark://master:7077 --cores 2 --memory 2g --work-dir /tmp/work
  depends_on: [master]

services:
  store:
    image: chrislusf/seaweedfs:4.00
    command: server -s3 -dir=/data
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]
  master:
    <<: *spark
    build: { context: .., dockerfile: docker/Dockerfile }
    command: spark-class org.apache.spark.deploy.master.Master --host master
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [store]
  worker-1: *worker
  worker-2: *worker

volumes:
  store:
