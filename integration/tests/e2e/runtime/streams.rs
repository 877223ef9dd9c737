//! Backpressure on exec streams. A test through the kubelet's server cannot cause it, because of the buffers in
//! between.

use std::time::Duration;

use futures::future::{join, join_all};
use mesolet_integration::{Machine, on_both_runtimes};
use mesolet_runtime::Streams;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::driver::{Driver, IDLE};

on_both_runtimes!(a_reader_that_stalls_as_the_command_ends_loses_nothing);

fn a_reader_that_stalls_as_the_command_ends_loses_nothing(machine: &Machine) {
    /// Longer than Docker waits for the output of a command that has ended.
    const STALL: Duration = Duration::from_secs(4);
    let driver = Driver::new(machine);
    let id = driver.start(&driver.host_network_pod("p"), driver.shell("c", IDLE));
    let print = async |size: usize| {
        let (stdout, mut pieces) = mpsc::channel(1);
        let command = ["head", "-c", &size.to_string(), "/dev/zero"].map(String::from);
        let call = driver.runtime.exec_streaming(&id, &command, Streams { stdout: Some(stdout), ..Default::default() });
        let read = async {
            let mut count = pieces.recv().await.unwrap().len();
            sleep(STALL).await;
            while let Some(piece) = pieces.recv().await {
                count += piece.len();
            }
            count
        };
        assert_eq!(join(call, read).await, (Ok(0), size));
    };
    // One of these just fills all the buffers on the way, so that its command ends while the reader stalls.
    driver.wait(join_all((1_100_000..2_000_000).step_by(75_000).map(print)));
}
