//! The `lance-sql` program, run as a user would. What needs a terminal is in `tests/python`.

mod large_files;
mod loading;
mod output;
mod scripts;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// A folder in which the program runs.
struct Folder(TempDir);

#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path().join(name), content).unwrap();
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lance-sql"));
        command.current_dir(self.path()).args(arguments);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        self.pipe(arguments, "")
    }

    fn pipe(&self, arguments: &[&str], input: &str) -> Outcome {
        let mut command = self.command(arguments);
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(input.as_bytes()).unwrap();
        drop(stdin);
        let output = child.wait_with_output().unwrap();
        Outcome {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The results of statements that must succeed.
    #[track_caller]
    fn print(&self, format: &str, sql: &str) -> String {
        let outcome = self.run(&["-q", "--format", format, "-c", sql]);
        assert_eq!(outcome.code, Some(0), "{sql}: {outcome:?}");
        outcome.stdout
    }

    #[track_caller]
    fn assert_fails(&self, sql: &str, expected: &[&str]) {
        let outcome = self.run(&["-q", "-c", sql]);
        assert_eq!(outcome.code, Some(1), "{sql}: {outcome:?}");
        for part in expected {
            assert!(outcome.stderr.contains(part), "{part}: {outcome:?}");
        }
    }
}
