//! The program's allocator: mimalloc for small blocks, and the system's for the rest.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

use mimalloc::MiMalloc;

/// mimalloc keeps each size in pages of its own, of up to 4 MiB for such blocks. The index's runs and filters have every
/// size and live long, so they would pin several times their own memory.
const LARGE: usize = 8 << 10;

const HUGE_PAGE: usize = 2 << 20;

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

macro_rules! by_size {
    ($layout:expr, $($call:tt)*) => {
        // SAFETY: a block's size names its allocator, and the caller vouches for the rest.
        unsafe { if $layout.size() >= LARGE { System.$($call)* } else { MiMalloc.$($call)* } }
    };
}

unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        advised(by_size!(layout, alloc(layout)), layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        by_size!(layout, alloc_zeroed(layout))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        by_size!(layout, dealloc(block, layout))
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if (layout.size() >= LARGE) == (size >= LARGE) {
            return by_size!(layout, realloc(block, layout, size));
        }
        // SAFETY: the caller vouches for the old block, and for `size` under its alignment.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// Asks for huge pages around a very large block, as mimalloc does for all of its own. Without them, each look-up in
/// the index also misses the TLB. A small `memory_limit` turns them off.
#[inline]
fn advised(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: it reads a flag of this process, and takes no pointer.
    #[cfg(target_os = "linux")]
    if size >= HUGE_PAGE / 4
        && unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0_usize, 0_usize, 0_usize, 0_usize) } == 0
    {
        let before = block.addr() % HUGE_PAGE;
        let length = (before + size).next_multiple_of(HUGE_PAGE);
        // SAFETY: this advice changes no byte, and passes over addresses that are not mapped.
        unsafe { libc::madvise(block.wrapping_sub(before).cast(), length, libc::MADV_HUGEPAGE) };
    }
    block
}
