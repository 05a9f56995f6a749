//! `Dataset::write` with a pool thread for each core, where by default Lance leaves two cores out.
//!
//! The pool's size is fixed for a process, so this one runs in a child, a write at a time.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::{Measured, Writer, lineitem, measure};

pub(super) const FLAG: &str = "--tuned-lance";

pub(super) struct TunedLance {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl TunedLance {
    /// Returns when the child has its rows.
    pub(super) fn start(scale: f64) -> Self {
        let cores = std::thread::available_parallelism().unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([FLAG, &scale.to_string()])
            .env("LANCE_CPU_THREADS", cores.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
        answers.next().unwrap().unwrap();
        Self { child, answers }
    }

    pub(super) fn measure(&mut self) -> Measured {
        writeln!(self.child.stdin.as_mut().unwrap()).unwrap();
        serde_json::from_str(&self.answers.next().unwrap().unwrap()).unwrap()
    }
}

impl Drop for TunedLance {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.child.wait();
    }
}

pub(super) async fn serve(scale: f64) {
    let batches = lineitem(scale);
    println!("ready");
    while std::io::stdin().read_line(&mut String::new()).unwrap() > 0 {
        let measured = measure(Writer::Lance, &batches).await;
        println!("{}", serde_json::to_string(&measured).unwrap());
    }
}
