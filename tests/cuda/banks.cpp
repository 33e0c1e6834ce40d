// Counts bank conflicts in shared memory, which has 32 banks of 4 bytes.
//
// The lanes of a warp run one after another here, so their accesses are matched up afterwards: each lane's nth access
// from one place in the code belongs to the same instruction. An instruction is served 128 bytes at a time, which is
// all 32 lanes for words, 16 for pairs of words, and 8 for chunks of 16 bytes and for the rows of ldmatrix.

#include <algorithm>
#include <tuple>

#include "standin.h"

namespace standin {

unsigned conflicts;

namespace {

struct Access {
    // The place in the code, how often this lane had been there, and which of the instruction's passes it is in.
    std::tuple<const void*, unsigned, unsigned> pass;
    // Wider accesses are aligned, so two of them collide just when their first words do.
    unsigned word;
};

std::vector<Access> accesses;
std::vector<std::pair<const void*, unsigned>> visits;
unsigned visitor = ~0u;

}  // namespace

void note_banks(unsigned address, size_t bytes, const void* site) {
    if (visitor != threadIdx.x) visitor = threadIdx.x, visits.clear();
    auto visit = std::find_if(visits.begin(), visits.end(), [&](const auto& known) { return known.first == site; });
    if (visit == visits.end()) visit = visits.insert(visit, {site, 0});
    accesses.push_back({{site, visit->second++, threadIdx.x % 32 * std::max<size_t>(bytes, 4) / 128}, address / 4});
}

unsigned count_conflicts() {
    std::sort(accesses.begin(), accesses.end(), [](const Access& a, const Access& b) { return std::tie(a.pass, a.word) < std::tie(b.pass, b.word); });
    unsigned further = 0;
    for (size_t first = 0, end; first < accesses.size(); first = end) {
        unsigned words[32] = {};
        for (end = first; end < accesses.size() && accesses[end].pass == accesses[first].pass; end++) {
            words[accesses[end].word % 32] += end == first || accesses[end].word != accesses[end - 1].word;
        }
        further += *std::max_element(words, words + 32) - 1;
    }
    accesses.clear(), visitor = ~0u;
    return further;
}

}  // namespace standin
