//! CUDA graphs, which replay a list of launches for the price of one.
//!
//! Lists of the same kernels share a graph, and only the nodes that differ from the last time are changed. A decode
//! step changes none. A pass of an encoder or a vocoder changes those whose rows are not as many as before.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr::{null, null_mut};

use cudarc::driver::{DriverError, sys};

use super::launch::Launch;

/// One for each size of a padded step, and a few for each other kind of step, whose tiles follow its rows.
const MAX_GRAPHS: usize = 128;
/// A graph gives up its place only when this many lists have been run since it last was.
const STALE_AFTER: u64 = 1024;
/// Fewer launches than this gain nothing.
const FEWEST_LAUNCHES: usize = 3;

pub struct Graphs {
    /// The least recently used comes first.
    known: VecDeque<Graph>,
    /// The shapes of the latest lists that were run without a graph.
    seen: VecDeque<u64>,
    /// How many lists have been run.
    clock: u64,
    starts_early: bool,
    pub built: usize,
    pub replayed: usize,
    pub ungraphed: usize,
}

struct Graph {
    /// A hash. Were two to collide, every node that differs would still be changed.
    shape: u64,
    last_run: u64,
    source: sys::CUgraph,
    ready: sys::CUgraphExec,
    nodes: Vec<(sys::CUgraphNode, Launch)>,
}

impl Graphs {
    /// With `starts_early`, each kernel may start while the one before it still runs.
    pub fn new(starts_early: bool) -> Self {
        Self {
            known: VecDeque::new(),
            seen: VecDeque::new(),
            clock: 0,
            starts_early,
            built: 0,
            replayed: 0,
            ungraphed: 0,
        }
    }

    /// # Safety
    /// As for [`Launch::issue`], of each.
    pub unsafe fn run(&mut self, launches: &[Launch], stream: sys::CUstream) -> Result<(), DriverError> {
        match self.graph_for(launches) {
            // SAFETY: by the caller's promise, since the graph does just what the list says.
            Ok(Some(ready)) => return unsafe { sys::cuGraphLaunch(ready, stream) }.result(),
            Ok(None) => {}
            // A driver that refuses early starts may still take plain graphs.
            Err(DriverError(code)) if self.starts_early && code != sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                self.starts_early = false;
                self.known.clear();
            }
            Err(error) => return Err(error),
        }
        self.ungraphed += launches.len();
        // SAFETY: by the caller's promise.
        launches.iter().try_for_each(|launch| unsafe { launch.issue(stream) })
    }

    fn graph_for(&mut self, launches: &[Launch]) -> Result<Option<sys::CUgraphExec>, DriverError> {
        self.clock += 1;
        let mut hasher = DefaultHasher::new();
        launches.iter().for_each(|launch| launch.shape().hash(&mut hasher));
        let shape = hasher.finish();
        let index = self.known.iter().rposition(|own| own.shape == shape && own.nodes.len() == launches.len());
        let mut graph = match index.and_then(|index| self.known.remove(index)) {
            Some(graph) => graph,
            None if self.is_worth_building(shape, launches) => {
                self.known.drain(..self.known.len().saturating_sub(MAX_GRAPHS - 1));
                self.built += 1;
                Graph::new(shape, launches, self.starts_early)?
            }
            None => return Ok(None),
        };
        graph.change_to(launches)?;
        (graph.last_run, self.replayed) = (self.clock, self.replayed + 1);
        self.known.push_back(graph);
        Ok(self.known.back().map(|graph| graph.ready))
    }

    /// Building a graph costs more than launching its kernels. So a list that may never come again has to come twice,
    /// and more lists than there are places cannot keep evicting one another.
    fn is_worth_building(&mut self, shape: u64, launches: &[Launch]) -> bool {
        if launches.len() < FEWEST_LAUNCHES {
            return false;
        }
        let will_repeat = launches.iter().any(|launch| launch.is_padded) || self.seen.contains(&shape);
        if !will_repeat {
            self.seen.truncate(2 * MAX_GRAPHS);
            self.seen.push_front(shape);
        }
        will_repeat && (self.known.len() < MAX_GRAPHS || self.clock - self.known[0].last_run >= STALE_AFTER)
    }
}

impl Graph {
    /// Built node by node. A stream capture would forbid calls that other workers make at the same time.
    fn new(shape: u64, launches: &[Launch], starts_early: bool) -> Result<Self, DriverError> {
        let mut graph = Self { shape, last_run: 0, source: null_mut(), ready: null_mut(), nodes: Vec::new() };
        let early = sys::CUgraphEdgeData {
            from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
            to_port: 0,
            type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
            reserved: [0; 5],
        };
        // SAFETY: each call gets handles that an earlier one made, and pointers to locals that outlive it.
        unsafe {
            sys::cuGraphCreate(&mut graph.source, 0).result()?;
            for launch in launches {
                let (mut node, before) = (null_mut(), graph.nodes.last().map(|(node, _)| node));
                let (after, count) = before.filter(|_| !starts_early).map_or((null(), 0), |node| (node, 1));
                launch
                    .as_node(|own| sys::cuGraphAddKernelNode_v2(&mut node, graph.source, after, count, own))
                    .result()?;
                if let Some(before) = before.filter(|_| starts_early) {
                    sys::cuGraphAddDependencies_v2(graph.source, before, &node, &early, 1).result()?;
                }
                graph.nodes.push((node, launch.clone()));
            }
            sys::cuGraphInstantiateWithFlags(&mut graph.ready, graph.source, 0).result()?;
        }
        Ok(graph)
    }

    /// A replay that is under way is not affected.
    fn change_to(&mut self, launches: &[Launch]) -> Result<(), DriverError> {
        for ((node, old), new) in self.nodes.iter_mut().zip(launches).filter(|((_, old), new)| old != *new) {
            // SAFETY: the node is this graph's, whose source is still alive.
            new.as_node(|own| unsafe { sys::cuGraphExecKernelNodeSetParams_v2(self.ready, *node, own) }).result()?;
            old.clone_from(new);
        }
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: both are ours or null, which the driver refuses. It lets a launch that is under way finish.
        unsafe {
            sys::cuGraphExecDestroy(self.ready).result().ok();
            sys::cuGraphDestroy(self.source).result().ok();
        }
    }
}
