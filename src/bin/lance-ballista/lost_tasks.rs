//! Has the scheduler hand out the tasks of an executor that died.
//!
//! Ballista 54.1 puts them back in its queue, but looks at the queue only when a job arrives or an
//! executor reports on its tasks. If the other executors are idle by then, the job waits for ever.
//! An empty report makes it look.

use std::convert::Infallible;
use std::error::Error;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ballista_core::serde::protobuf::UpdateTaskStatusParams;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

type Server = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

const INTERVAL: Duration = Duration::from_secs(2);

/// `address` is where `server` listens.
pub(crate) async fn keep_offering(server: Server, mut address: SocketAddr) -> Infallible {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    loop {
        tokio::time::sleep(INTERVAL).await;
        if server.running_job_number() > 0
            && let Err(error) = report_nothing(&server, address).await
        {
            log::warn!("waiting tasks could not be offered to the executors: {error}");
        }
    }
}

async fn report_nothing(server: &Server, address: SocketAddr) -> Result<(), Box<dyn Error>> {
    let executors = server.state.executor_manager.get_executors_state().await?;
    let mut client = SchedulerGrpcClient::connect(format!("http://{address}")).await?;
    // A report from an executor that has just died is ignored, so send one for each.
    for (executor, ..) in executors {
        let report = UpdateTaskStatusParams {
            executor_id: executor.id,
            task_status: Vec::new(),
        };
        client.update_task_status(report).await?;
    }
    Ok(())
}
