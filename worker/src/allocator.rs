//! Sets how much the allocator holds back: little under a small `memory_limit`, and otherwise enough to spare page faults.

use libmimalloc_sys::{mi_option_set, mi_option_t};

/// The milliseconds for which mimalloc keeps freed pages. Its bindings have no name for this option.
const PURGE_DELAY: mi_option_t = 15;
/// In its default of a second, a busy worker frees a few hundred megabytes.
const SMALL_LIMIT: usize = 4 << 30;

/// glibc would have eight heaps for each core, and each keeps what it has freed. It fixes their number once it has a
/// few, so this comes before any thread.
pub fn limit_heaps() {
    // SAFETY: it stores one number, under its own lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, std::thread::available_parallelism().map_or(1, usize::from) as i32)
    };
}

pub fn fit_to(limit: usize) {
    if limit < SMALL_LIMIT {
        // SAFETY: it stores one number, and ignores an option that it does not know.
        unsafe { mi_option_set(PURGE_DELAY, 10) };
        // A huge page counts whole as soon as one byte of it is used.
        // SAFETY: it sets a flag of this process, and takes no pointer.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize)
        };
        // glibc gives a mapped block back at once, and may keep any other.
        // SAFETY: it stores one number, under its own lock.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10)
        };
    } else {
        // A heap that grows by less than a huge page never gets one.
        // SAFETY: each call stores one number, under its own lock.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
            libc::mallopt(libc::M_TOP_PAD, 8 << 20)
        };
    }
}

#[cfg(test)]
mod tests {
    use libmimalloc_sys::mi_option_get;

    use super::*;

    #[test]
    fn the_option_is_the_one_whose_default_is_a_second() {
        assert_eq!(unsafe { mi_option_get(PURGE_DELAY) }, 1000);
    }
}
