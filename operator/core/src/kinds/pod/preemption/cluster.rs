//! Who takes room on each node, and whom a waiting pod would have to preempt there.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::fit::{Resident, depends_on_other_pods, is_eligible, limits, refusal, used};
use crate::json::Json;
use crate::kinds::pdb;
use crate::kinds::pod::nomination::{Nomination, Waiting, is_dns, may_preempt, priority};
use crate::kinds::pod::room::{self, Amounts};
use crate::sync::Context;

/// How long a node stays held after its victims' grace period, for the host's scheduler to try the preemptor again.
const HOLD_SECONDS: i64 = 60;
/// A grace period has no upper bound, and a timer has.
const LONGEST_GRACE_SECONDS: i64 = 24 * 60 * 60;

pub struct Cluster<'a> {
    pub nodes: Vec<Value>,
    pub pdbs: Vec<Value>,
    /// The host is draining one of the tenant's nodes.
    pub draining: bool,
    pub residents: BTreeMap<String, Vec<Resident<'a>>>,
}

/// What decides whether room can be made for a pod. The pods of a burst have the same.
fn needs(pod: &Value, wait: &Waiting) -> (String, Amounts) {
    let placement =
        pod.pick(&["metadata.namespace", "spec.affinity", "spec.nodeSelector", "spec.priority", "spec.tolerations"]);
    let claims = pod.each("spec.volumes[].persistentVolumeClaim.claimName");
    (json!([placement, claims, room::host_ports(pod), wait.verdict]).to_string(), room::requests(pod))
}

pub fn is_victim(nomination: &Nomination, pod: &Value) -> bool {
    nomination.victims.iter().any(|uid| uid == pod.uid())
}

fn protects(budget: &Value, pod: &Value) -> bool {
    budget.namespace() == pod.namespace() && pdb::covers(budget, pod)
}

impl<'a> Cluster<'a> {
    pub fn on(&self, node: &str) -> Vec<&Resident<'a>> {
        self.residents.get(node).into_iter().flatten().collect()
    }

    pub fn admit(&mut self, pod: &'a Value, node: &str, bound: bool) {
        if !node.is_empty() {
            let resident = Resident { pod, requests: room::requests(pod), bound, leaving: pod.is_terminating() };
            self.residents.entry(node.to_owned()).or_default().push(resident);
        }
    }

    /// The cache may not show their deletion yet.
    pub fn mark_leaving(&mut self, nomination: &Nomination) {
        for resident in self.residents.get_mut(&nomination.node).into_iter().flatten() {
            resident.leaving |= is_victim(nomination, resident.pod);
        }
    }

    /// For a pod that requests the tenant's own resources.
    pub fn place(&self, cx: &Context<'_>, pod: &Value, wait: &Waiting, last: &Nomination) -> Nomination {
        let nodes = self.nodes.iter().filter(|node| is_eligible(cx, pod, node));
        let mut nodes: Vec<_> = nodes.map(|node| (node.name(), limits(node, wait))).collect();
        nodes.sort_by_key(|(node, _)| (*node != last.node, self.on(node).len()));
        let mut reason = format!("OutOf{}", wait.own_resources.first().map_or("", String::as_str));
        for (node, limits) in &nodes {
            match refusal(pod, limits, &self.on(node)) {
                Some(found) => reason = found,
                None => return Nomination { node: (*node).to_owned(), granted: true, ..Nomination::default() },
            }
        }
        let Some(mut next) = self.cheapest(pod, &nodes) else {
            return Nomination { refusal: reason, ..Nomination::default() };
        };
        if next.node == last.node {
            next.victims.extend(last.victims.iter().cloned());
        }
        next
    }

    /// A pod gets one round of victims: if that was in vain, another would be.
    pub fn keep_or_make_room(
        &self,
        cx: &Context<'_>,
        pod: &Value,
        wait: &Waiting,
        last: Nomination,
        hopeless: &mut BTreeSet<(String, Amounts)>,
    ) -> Option<Nomination> {
        if last.until.is_some_and(|until| until > cx.now.as_second() || !last.victims.is_empty()) {
            return Some(last);
        }
        if !may_preempt(pod) || depends_on_other_pods(pod) || !room::lacks_only_room(&wait.verdict) {
            return None;
        }
        let needed = needs(pod, wait);
        if hopeless.contains(&needed) {
            return None;
        }
        let next = self.make_room_on_the_host(cx, pod, wait);
        if next.is_none() {
            hopeless.insert(needed);
        }
        next
    }

    /// The neighbours' pods cannot be seen, so a node is taken to have none left of what the host says is lacking.
    fn make_room_on_the_host(&self, cx: &Context<'_>, pod: &Value, wait: &Waiting) -> Option<Nomination> {
        let mut nodes = Vec::new();
        for node in self.nodes.iter().filter(|node| is_eligible(cx, pod, node)) {
            let (mut limits, mut bound) = (limits(node, wait), self.on(node.name()));
            bound.retain(|found| found.bound);
            for name in room::lacking(&wait.verdict) {
                limits.insert(name.to_owned(), used(name, &bound));
            }
            // Unless a pod of the tenant has the port, a neighbour's may.
            if refusal(pod, &limits, &bound)
                .is_some_and(|reason| reason == room::NODE_PORTS || !room::lacks_ports(&wait.verdict))
            {
                nodes.push((node.name(), limits));
            }
        }
        let mut next = self.cheapest(pod, &nodes)?;
        let going = self.on(&next.node).into_iter().filter(|found| found.leaving || is_victim(&next, found.pod));
        let grace = going.filter_map(|found| found.pod.int("spec.terminationGracePeriodSeconds")).max().unwrap_or(0);
        next.until = Some(cx.now.as_second() + grace.clamp(0, LONGEST_GRACE_SECONDS) + HOLD_SECONDS);
        Some(next)
    }

    /// The node whose victims break the fewest PDBs, then have the lowest priority, then are fewest.
    fn cheapest(&self, pod: &Value, nodes: &[(&str, Amounts)]) -> Option<Nomination> {
        if !may_preempt(pod) || depends_on_other_pods(pod) {
            return None;
        }
        let options = nodes.iter().filter_map(|(node, limits)| Some((*node, self.victims(pod, node, limits)?)));
        let (node, victims) = options.min_by_key(|(_, victims)| {
            let broken = victims.iter().filter(|(_, breaks_pdb)| *breaks_pdb).count();
            let priorities = || victims.iter().map(|(victim, _)| priority(victim));
            (broken, priorities().max(), victims.len(), priorities().fold(0, i64::saturating_add))
        })?;
        let victims = victims.iter().map(|(victim, _)| victim.uid().to_owned()).collect();
        Some(Nomination { node: node.to_owned(), victims, ..Nomination::default() })
    }

    /// As kube-scheduler does: takes every pod of lower priority away, and puts back each that still fits, beginning
    /// with those that a PDB protects. Each victim comes with whether it is one of those.
    fn victims(&self, pod: &Value, node: &str, limits: &Amounts) -> Option<Vec<(&'a Value, bool)>> {
        let staying = self.on(node).into_iter().filter(|found| !found.leaving);
        // A deletion asks no PDB, and a drain may be using what that allows. The tenant did not choose its DNS's priority.
        let is_spared =
            |other: &Value| (self.draining || is_dns(pod)) && self.pdbs.iter().any(|budget| protects(budget, other));
        let (mut lower, mut kept): (Vec<_>, Vec<_>) =
            staying.partition(|found| found.bound && priority(found.pod) < priority(pod) && !is_spared(found.pod));
        if refusal(pod, limits, &kept).is_some() {
            return None;
        }
        lower.sort_by_key(|found| {
            (Reverse(priority(found.pod)), found.pod.time("status.startTime").unwrap_or(Timestamp::MAX))
        });
        let mut allowed: Vec<_> =
            self.pdbs.iter().map(|pdb| pdb.int("status.disruptionsAllowed").unwrap_or(0)).collect();
        let mut candidates = Vec::new();
        for found in lower {
            let mut breaks_pdb = false;
            for (budget, left) in self.pdbs.iter().zip(&mut allowed) {
                if protects(budget, found.pod) {
                    *left = left.saturating_sub(1);
                    breaks_pdb |= *left < 0;
                }
            }
            candidates.push((found, breaks_pdb));
        }
        candidates.sort_by_key(|(_, breaks_pdb)| !*breaks_pdb);
        let mut victims = Vec::new();
        for (found, breaks_pdb) in candidates {
            kept.push(found);
            if refusal(pod, limits, &kept).is_some() {
                kept.pop();
                victims.push((found.pod, breaks_pdb));
            }
        }
        Some(victims)
    }
}
