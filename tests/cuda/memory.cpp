// Device memory, and the checks on each access to it.
//
// In the bounds and race builds the kernels are compiled with -fsanitize=thread, but linked to the hooks at the end
// of this file in place of that sanitizer's own library.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "standin.h"

namespace standin {

Clock clock;

namespace {

// Addresses are never used twice, so a stale pointer stays invalid. Shared memory comes first.
constexpr size_t SPACE = 64ul << 30, SHARED = 256 << 10, GAP = 4096;

template <typename T>
T* reserve(size_t count) {
    return static_cast<T*>(mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

char* const space = reserve<char>(SPACE);
size_t used = SHARED + GAP, shared_bytes;

struct Allocation {
    size_t bytes;
    int device;
};
std::map<const char*, Allocation> allocations;

#ifdef BOUNDS
char* const is_valid = reserve<char>(SPACE);
#endif

#ifdef RACE
// A thread's number, or SEVERAL plus a warp's for several of its lanes, or EVERYONE.
constexpr uint16_t SEVERAL = 2048, EVERYONE = 4096;

struct Cell {
    uint32_t write_time, read_time;
    uint16_t writer, reader;
};
// One for every two bytes.
Cell* const cells = reserve<Cell>(SPACE / 2);

bool is_my_warp(uint16_t who) { return who == SEVERAL + threadIdx.x / 32 || who / 32 == threadIdx.x / 32; }

// A ticket that a block of the running launch has taken, and how much of that block's work came before it.
struct Ticket {
    const unsigned* counter;
    uint32_t block, barrier;
    uint16_t thread;
};
std::vector<Ticket> tickets;

// Whether another block made an access before it took a ticket, and this thread comes after a later one of that counter.
bool is_released(uint32_t time) {
    if (tickets.empty() || tickets.back().block != clock.block) return false;
    const Ticket& own = tickets.back();
    if (own.thread != threadIdx.x && own.barrier == clock.barrier) return false;
    const auto after = std::upper_bound(tickets.begin(), tickets.end(), time, [](uint32_t time, const Ticket& other) { return time < other.block; });
    return after != tickets.begin() && after[-1].counter == own.counter && time < after[-1].barrier;
}

// Whether an access is sure to come before the running thread's. Each block has shared memory of its own.
bool is_ordered(uint32_t time, uint16_t who, bool in_shared) {
    if (time < (in_shared ? clock.block : clock.launch)) return true;
    if (time < clock.block) return is_released(time);
    return time < clock.barrier || who == threadIdx.x || (is_my_warp(who) && time < clock.warps[threadIdx.x / 32]);
}

void check_order(Cell& cell, bool in_shared, bool is_write) {
    const char* memory = in_shared ? "shared" : "global";
    if (!in_shared && (is_write || cell.write_time) && !has_awaited_inputs()) fail("a race with the kernel before, which may still be running");
    if (!is_ordered(cell.write_time, cell.writer, in_shared)) fail("a race with a write to %s memory", memory);
    const bool follows_reads = is_ordered(cell.read_time, cell.reader, in_shared);
    if (is_write) {
        if (!follows_reads) fail("a race with a read of %s memory", memory);
        cell.write_time = clock.now, cell.writer = threadIdx.x;
    } else if (in_shared && cell.write_time < clock.block) {
        fail("a read of shared memory that was never written");
    } else if (cell.read_time >= clock.block || follows_reads) {
        // A read by an earlier block stays on record, since nothing can be ordered after it.
        cell.reader = follows_reads ? threadIdx.x : is_my_warp(cell.reader) ? SEVERAL + threadIdx.x / 32 : EVERYONE;
        cell.read_time = clock.now;
    }
}
#endif

}  // namespace

// Fresh memory holds NaNs, as floats and as halves, unless there is so much that only the parts in use can be afforded.
void* allocate(size_t bytes, int device) {
    if (used + bytes + 2 * GAP > SPACE) return nullptr;
    char* pointer = space + used;
    if (bytes < 1ul << 32) memset(pointer, 0xff, bytes + 256);
#ifdef BOUNDS
    memset(is_valid + used, 1, bytes);
#endif
    used += (bytes + 2 * GAP - 1) / GAP * GAP;
    allocations[pointer] = {bytes, device};
    return pointer;
}

size_t release(void* pointer) {
    const auto found = allocations.find(static_cast<char*>(pointer));
    if (found == allocations.end()) return 0;
    const size_t bytes = found->second.bytes;
    madvise(pointer, bytes, MADV_DONTNEED);
#ifdef BOUNDS
    madvise(is_valid + (found->first - space), bytes, MADV_DONTNEED);
#endif
    allocations.erase(found);
    return bytes;
}

int owner(const void* pointer, size_t bytes) {
    auto found = allocations.upper_bound(static_cast<const char*>(pointer));
    if (found == allocations.begin()) return -1;
    --found;
    return static_cast<const char*>(pointer) + bytes <= found->first + found->second.bytes ? found->second.device : -1;
}

bool is_shared(const void* pointer) { return static_cast<size_t>(static_cast<const char*>(pointer) - space) < SHARED; }

char* open_shared(size_t bytes) {
    shared_bytes = bytes;
    return static_cast<char*>(memset(space + GAP, 0xff, bytes));
}

unsigned shared_address(const void* pointer) { return static_cast<const char*>(pointer) - space; }
const char* shared_at(unsigned address) { return space + address; }

// Anything outside the device's space is a thread's own variable.
void touch([[maybe_unused]] const void* pointer, [[maybe_unused]] size_t bytes, [[maybe_unused]] bool is_write, [[maybe_unused]] const void* site) {
#if defined(BOUNDS) || defined(RACE)
    const size_t at = static_cast<const char*>(pointer) - space;
    if (at >= SPACE) return;
#endif
#ifdef BOUNDS
    if (at < SHARED ? at < GAP || at + bytes > GAP + shared_bytes : !is_valid[at] || !is_valid[at + bytes - 1]) {
        fail("a %s out of bounds, in %s memory", is_write ? "write" : "read", at < SHARED ? "shared" : "global");
    }
    if (at < SHARED && site) note_banks(at, bytes, site);
#endif
#ifdef RACE
    for (size_t cell = at / 2; cell <= (at + bytes - 1) / 2; cell++) check_order(cells[cell], at < SHARED, is_write);
#endif
}

void move(void* to, const void* from, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(is_shared(to) ? to : from) % bytes) fail("a misaligned access to shared memory");
    touch(from, bytes, false, __builtin_return_address(0));
    touch(to, bytes, true, __builtin_return_address(0));
    bytes == 16 ? memcpy(to, from, 16) : memcpy(to, from, 8);
}

// Like reads, atomic operations race with plain writes but not with one another.
int add_atomically(int* to, int amount) {
    touch(to, sizeof *to, false, nullptr);
    return (*to += amount) - amount;
}

unsigned take_ticket(unsigned* counter, unsigned last) {
    touch(counter, sizeof *counter, false, nullptr);
#ifdef RACE
    if (!tickets.empty() && tickets.back().block < clock.launch) tickets.clear();
    tickets.push_back({counter, clock.block, clock.barrier, static_cast<uint16_t>(threadIdx.x)});
#endif
    const unsigned ticket = *counter;
    *counter = ticket >= last ? 0 : ticket + 1;
    return ticket;
}

}  // namespace standin

#define HOOKS(size)                                                                                              \
    void __tsan_read##size(void* pointer) { standin::touch(pointer, size, false, __builtin_return_address(0)); } \
    void __tsan_write##size(void* pointer) { standin::touch(pointer, size, true, __builtin_return_address(0)); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* pointer, size_t bytes) { standin::touch(pointer, bytes, false, __builtin_return_address(0)); }
void __tsan_write_range(void* pointer, size_t bytes) { standin::touch(pointer, bytes, true, __builtin_return_address(0)); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}
}
