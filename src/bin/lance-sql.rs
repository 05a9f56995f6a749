//! SQL on a folder of Lance tables, as a shell or on scripts.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    ExitCode::from(datafusion_lance::cli::main(std::env::args_os()))
}
