//! Loads the shared object and calls it. This program links none of bpfperf, so it has no symbols
//! to lend, and `RTLD_NOW` fails on any that the object leaves undefined.

use std::ffi::{CStr, CString, c_void};

fn main() {
    let path = std::env::args().nth(1).expect("the shared object's path");
    let path = CString::new(path).unwrap();
    // SAFETY: the strings are live, and the symbol has this type in lib.rs.
    let status = unsafe {
        let found = |pointer: *mut c_void| {
            assert!(!pointer.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
            pointer
        };
        let object = found(libc::dlopen(path.as_ptr(), libc::RTLD_NOW));
        let check = found(libc::dlsym(object, c"consumer_check".as_ptr()));
        std::mem::transmute::<*mut c_void, extern "C" fn() -> i32>(check)()
    };
    std::process::exit(status);
}
