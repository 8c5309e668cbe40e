//! The library, linked into a program.

mod check;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    check::check()
}
