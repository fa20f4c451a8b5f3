//! The program's allocator: mimalloc for small blocks, and the system's for the rest.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

use mimalloc::MiMalloc;

/// mimalloc keeps each size in pages of its own, of up to 4 MiB for such blocks. The index's runs and filters have every
/// size and live long, so they would pin several times their own memory.
const LARGE: usize = 8 << 10;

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
        by_size!(layout, alloc(layout))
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
