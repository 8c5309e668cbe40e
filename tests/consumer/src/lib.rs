//! The library, linked into a shared object, as a binding for another language is.

mod check;

/// Returns 0 if the count is right.
#[unsafe(no_mangle)]
pub extern "C" fn consumer_check() -> i32 {
    let checked = check::check().inspect_err(|error| eprintln!("{error}"));
    checked.is_err().into()
}
