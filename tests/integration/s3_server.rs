//! An S3 server for one test: SeaweedFS, from PATH, on free loopback ports.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use lance_io::object_store::{ObjectStore, ObjectStoreParams, StorageOptionsAccessor};
use tempfile::TempDir;

pub(crate) const BUCKET: &str = "lance-test";
const ACCESS_KEY: &str = "test-access-key";
const SECRET_KEY: &str = "test-secret-key";

pub(crate) struct S3Server {
    process: Child,
    endpoint: String,
    folder: TempDir,
}

impl S3Server {
    /// Returns once the bucket takes writes.
    pub(crate) async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let identity = serde_json::json!({"identities": [{
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        std::fs::write(folder.path().join("keys.json"), identity.to_string()).unwrap();
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let services = ["s3", "filer", "master", "volume"];
        let flags = services
            .iter()
            .flat_map(|name| [format!("-{name}.port"), format!("-{name}.port.grpc")]);
        let process = Command::new("weed")
            .args([
                "server",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
            ])
            .args(["-s3", "-s3.port.iceberg=0", "-s3.config=keys.json"])
            .args([
                "-master.volumeSizeLimitMB=64",
                "-volume.max=50",
                "-master.raftHashicorp",
            ])
            .args(
                flags
                    .zip(ports)
                    .map(|(flag, port)| format!("{flag}={port}")),
            )
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(folder.path().join("log")).unwrap())
            .spawn()
            .expect("S3 tests need SeaweedFS's `weed` on PATH; `./dev test-services` brings it");
        let mut server = Self {
            process,
            endpoint: format!("http://127.0.0.1:{}", ports[0]),
            folder,
        };

        let started = Instant::now();
        while !(make_bucket(ports[2]).is_ok_and(|made| made)
            && TcpStream::connect(("127.0.0.1", ports[0])).is_ok()
            && server.takes_writes().await)
        {
            let failed =
                server.process.try_wait().unwrap().is_some() || started.elapsed().as_secs() > 180;
            assert!(
                !failed,
                "{}",
                std::fs::read_to_string(server.folder.path().join("log")).unwrap()
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        server
    }

    pub(crate) fn uri(&self, name: &str) -> String {
        format!("s3://{BUCKET}/{name}")
    }

    pub(crate) fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub(crate) fn options(&self) -> HashMap<String, String> {
        storage_options(self.endpoint())
    }

    /// The options, for another process.
    pub(crate) fn environment(&self) -> HashMap<String, String> {
        let options = self
            .options()
            .into_iter()
            .map(|(key, value)| (key.to_uppercase(), value));
        options
            .chain([("AWS_EC2_METADATA_DISABLED".to_owned(), "true".to_owned())])
            .collect()
    }

    async fn takes_writes(&self) -> bool {
        let options = StorageOptionsAccessor::with_static_options(self.options());
        let params = ObjectStoreParams {
            storage_options_accessor: Some(options.into()),
            ..Default::default()
        };
        let (store, path) =
            ObjectStore::from_uri_and_params(Default::default(), &self.uri("ready"), &params)
                .await
                .unwrap();
        store.put(&path, b"ready").await.is_ok()
    }
}

/// Everything that a client needs, so that it looks nowhere else.
pub(crate) fn storage_options(endpoint: &str) -> HashMap<String, String> {
    let options = [
        ("aws_endpoint", endpoint.to_owned()),
        ("aws_region", "us-east-1".to_owned()),
        ("aws_access_key_id", ACCESS_KEY.to_owned()),
        ("aws_secret_access_key", SECRET_KEY.to_owned()),
        ("aws_allow_http", "true".to_owned()),
    ];
    options
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

/// To SeaweedFS a bucket is a folder of its filer, and making that takes no signature.
fn make_bucket(filer_port: u16) -> std::io::Result<bool> {
    let mut filer = TcpStream::connect(("127.0.0.1", filer_port))?;
    filer.set_read_timeout(Some(Duration::from_secs(10)))?;
    write!(
        filer,
        "POST /buckets/{BUCKET}/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n"
    )?;
    let mut reply = String::new();
    filer.read_to_string(&mut reply)?;
    Ok(reply.contains(" 201 ") || reply.contains("already exists"))
}

impl Drop for S3Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
