//! The kmatrix command.

fn main() -> std::process::ExitCode {
    kmatrix::main()
}
