//! Name lookups that are safe in a static binary.

use std::ffi::{c_char, c_int};

/// Keeps a static binary to the lookups built into glibc: files and DNS. Call it first in `main`.
///
/// Otherwise glibc loads the plug-ins that the host's `nsswitch.conf` names, which belong to another glibc and crash
/// the process. A dynamic binary is left as it is.
#[allow(unsafe_code)]
pub(crate) fn use_builtin_name_lookups() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    if !cfg!(target_feature = "crt-static") {
        return;
    }
    for database in [c"hosts", c"passwd", c"group", c"initgroups", c"services"] {
        let services = if database == c"hosts" { c"files dns" } else { c"files" };
        // SAFETY: both arguments are NUL-terminated and static.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
