//! The process that holds a pod's namespaces open. It reaps orphans, and exits on SIGTERM or SIGINT.
//!
//! It uses no library, so it links statically with whatever Rust target is installed.

#![no_std]
#![no_main]

use core::arch::{asm, global_asm};

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("mesolet runs on Linux, on x86_64 and aarch64");

const IS_X86_64: bool = cfg!(target_arch = "x86_64");
const SIGPROCMASK: usize = if IS_X86_64 { 14 } else { 135 };
const SIGTIMEDWAIT: usize = if IS_X86_64 { 128 } else { 137 };
const WAIT4: usize = if IS_X86_64 { 61 } else { 260 };
const EXIT_GROUP: usize = if IS_X86_64 { 231 } else { 94 };

#[cfg(target_arch = "x86_64")]
global_asm!(".globl _start", "_start:", "call {}", sym main);
#[cfg(target_arch = "aarch64")]
global_asm!(".globl _start", "_start:", "bl {}", sym main);

unsafe fn syscall(number: usize, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: this is the kernel's calling convention; the caller vouches for the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            options(nostack));
    }
    result
}

const SIGINT: isize = 2;
const SIGTERM: isize = 15;
const SIGCHLD: isize = 17;
const SIG_BLOCK: usize = 0;
const ANY_CHILD: usize = usize::MAX;
const WNOHANG: usize = 1;

static SIGNALS: u64 = 1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGCHLD - 1);

extern "C" fn main() -> ! {
    let (signals, size) = (&raw const SIGNALS as usize, size_of::<u64>());
    // SAFETY: the only pointer passed is to a static, which the kernel reads.
    unsafe {
        // Process 1 is sent only the signals that it handles or blocks.
        syscall(SIGPROCMASK, [SIG_BLOCK, signals, 0, size]);
        loop {
            while syscall(WAIT4, [ANY_CHILD, 0, WNOHANG, 0]) > 0 {}
            if let SIGINT | SIGTERM = syscall(SIGTIMEDWAIT, [signals, 0, 0, size]) {
                syscall(EXIT_GROUP, [0; 4]);
            }
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
