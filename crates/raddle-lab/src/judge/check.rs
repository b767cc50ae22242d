//! Holds a candidate to the reference, on calls and inputs that it cannot foresee.

use std::path::Path;

use raddle_core::check::{Purpose, worst};
use raddle_core::tuning::StoredPlan;
use raddle_core::{Access, Result, Tensor, invalid};

use super::hearing::{Heard, Hearing, Stop};
use super::{Checked, LineFigures, Stage};
use crate::task::{Draw, Origin, Room, Style, Workload};
use crate::worker::{Ran, Request, Runner};
use crate::{Parameters, files};

/// The calls at sizes that are drawn anew for each verdict.
const RESIZED: usize = 4;

/// The targets that a candidate takes, by their places, with its plan for each.
pub(super) type Plans = Vec<(usize, StoredPlan)>;

/// Every operand as a worker left it in `folder`.
pub(super) fn results_in(folder: &Path, workload: &Workload) -> Result<Vec<Tensor>> {
    workload.operands.iter().map(|slot| files::load(&slot.spec, folder, &slot.name)).collect()
}

/// The share of the tolerance that `got` uses, if that is at most `allowed`.
pub(super) fn agreement(workload: &Workload, draw: &Draw, got: &[Tensor], allowed: f64) -> Heard<f64> {
    match draw.worst(workload, got)? {
        Some((place, off)) if off.share > allowed => {
            let (slot, position) = (&workload.operands[place], off.position);
            let reason = if slot.spec.dtype().roundoff() > 0.0 {
                let (got, expected) = (off.got as f32, off.expected as f32);
                format!(
                    "`{}`{position:?} is {got:e}{}, but the reference has {expected:e}; the tolerance is {:.1e} of \
                     that plus its row's root mean square",
                    slot.name,
                    if got.is_nan() { " or unwritten" } else { "" },
                    allowed * draw.tolerances[place]
                )
            } else {
                let (name, got, expected) = (&slot.name, off.got, off.expected);
                format!(
                    "`{name}`{position:?} is {got}, but the reference has {expected}; integers must be equal"
                )
            };
            Err(Stop::at(Stage::Result, reason))
        }
        off => Ok(off.map_or(0.0, |(_, off)| off.share / allowed)),
    }
}

impl Hearing<'_> {
    pub fn room(&self) -> Room {
        if self.card().index.is_some() { Room::REFERENCE } else { Room::SIMULATOR }
    }

    /// The plans for the targets, of which a candidate must take enough.
    pub fn target_plans(&self, parameters: &Parameters) -> Heard<Plans> {
        let mut plans = Plans::new();
        for (place, target) in self.task.targets().iter().enumerate() {
            match self.plan(target, parameters)? {
                Some(plan) => plans.push((place, plan)),
                None if self.task.is_strict => {
                    return Err(Stop::at(Stage::Plan, format!("`requires` declines the target {target}")));
                }
                None => {}
            }
        }
        match self.task.targets().first() {
            Some(first) if plans.is_empty() => {
                Err(Stop::at(Stage::Plan, format!("`requires` declines every target, such as {first}")))
            }
            _ => Ok(plans),
        }
    }

    pub fn check(&mut self, with: &Parameters) -> Heard<Plans> {
        let parameters = self.manifest.parameters_with(with).map_err(|reason| invalid!("{reason}"))?;
        let verdict = &mut *self.verdict;
        (verdict.kernels, verdict.checks, verdict.traffic, verdict.too_large) = Default::default();
        (verdict.parameters, verdict.warnings) = (parameters.clone(), String::new());
        let (task, room, plans) = (self.task, self.room(), self.target_plans(&parameters)?);
        let declined = task
            .targets()
            .iter()
            .enumerate()
            .filter(|(place, _)| plans.iter().all(|(taken, _)| taken != place));
        self.verdict.declined = declined.map(|(_, target)| target.name.clone()).collect();

        let small = self.small_calls(&plans, &parameters)?;
        // Most mistakes show in any one build, and at once.
        small.iter().take(1).try_for_each(|(_, plan, _)| self.admit(plan))?;
        self.compile(small.iter().map(|(_, plan, _)| plan).chain(plans.iter().map(|(_, plan)| plan)))?;
        for (workload, plan, styles) in &small {
            self.admit(plan).map_err(|stop| stop.on(&workload.name))?;
            styles.iter().try_for_each(|&(style, turn)| self.check_once(workload, plan, style, turn))?;
        }
        for (place, plan) in &plans {
            let target = &task.targets()[*place];
            self.admit(plan).map_err(|stop| stop.on(&target.name))?;
            match (self.card().index, &target.origin) {
                _ if room.holds(target) => self.check_once(target, plan, Style::AsGiven, 0)?,
                (None, _) => self.verdict.too_large.push(target.name.clone()),
                (Some(_), Origin::Problem(..)) => self.check_once(target, plan, Style::AsGiven, 0)?,
                (Some(_), Origin::Case(_)) => self.check_with_witness(*place, plan)?,
            }
        }
        if self.verdict.checks.is_empty() {
            return Err(Stop::at(
                Stage::Unsupported,
                "no call that it takes is small enough for the simulator; use a GPU",
            ));
        }
        Ok(plans)
    }

    /// The calls that a reference can get through, each with the inputs that it is to be tried on.
    #[expect(clippy::type_complexity)]
    fn small_calls(
        &mut self,
        plans: &Plans,
        parameters: &Parameters,
    ) -> Heard<Vec<(Workload, StoredPlan, Vec<(Style, usize)>)>> {
        let (task, room, mut edges) = (self.task, self.room(), Vec::new());
        for edge in task.edges().iter().filter(|edge| room.holds(edge)) {
            edges.extend(
                self.plan(edge, parameters)?.map(|plan| (edge.clone(), plan, vec![(Style::AsGiven, 0)])),
            );
        }
        let targets = Vec::from_iter(plans.iter().map(|(place, _)| &task.targets()[*place]));
        let plain_edges = Vec::from_iter(
            edges.iter().map(|(edge, ..)| edge).filter(|edge| edge.purpose() == Purpose::Edge),
        );
        let bases = if targets.is_empty() { &plain_edges } else { &targets };

        let (mut calls, mut rng) = (Vec::new(), self.rng.fork());
        let first_long = rng.usize(..1 << 16);
        // A plan that fails is taken, so that its failure is seen.
        let takes = |workload: &Workload| !matches!(self.plan(workload, parameters), Ok(None));
        for round in 0..RESIZED {
            let Some(&base) = rng.choice(bases) else { break };
            let unchanged = || {
                let is_in_reach = |call: &&&Workload| {
                    room.holds(call) || (task.path().is_some() && self.card().index.is_some())
                };
                [&base]
                    .into_iter()
                    .chain(bases)
                    .chain(&plain_edges)
                    .find(is_in_reach)
                    .map(|&call| call.clone())
            };
            let Some(workload) =
                task.resized(base, first_long + round, room, &mut rng, takes).or_else(unchanged)
            else {
                continue;
            };
            // Each harsh style meets the first input in two calls, and any input in one.
            let harsh = Style::HARSH.into_iter().zip(round..).map(|(style, turn)| (style, turn % RESIZED));
            let harsh = harsh.filter(|(_, turn)| *turn < 3).map(|(style, turn)| (style, turn / 2));
            let styles = Vec::from_iter([(Style::AsGiven, 0), (Style::Signed, 0)].into_iter().chain(harsh));
            calls.extend(self.plan(&workload, parameters)?.map(|plan| (workload, plan, styles)));
        }
        calls.extend(edges);
        Ok(calls)
    }

    fn run(&mut self, runner: Runner, workload: &Workload, draw: &Draw) -> Heard<(Ran, Vec<Tensor>)> {
        let (folder, results) = (files::scratch_folder()?, files::scratch_folder()?);
        workload
            .inputs()
            .zip(&draw.inputs)
            .try_for_each(|(slot, input)| files::save(input, folder.path(), &slot.name))?;
        let (is_ours, operands, seed) =
            (matches!(runner, Runner::Shipped(_)), workload.operands.clone(), self.rng.u64(..1000));
        let request = Request::Run {
            runner,
            operands,
            folder: folder.path().into(),
            results: results.path().into(),
            seed,
        };
        let ran = if is_ours { self.prepare(&request) } else { self.ask(&request) }?;
        Ok((ran, results_in(results.path(), workload)?))
    }

    fn check_once(&mut self, workload: &Workload, plan: &StoredPlan, style: Style, turn: usize) -> Heard<()> {
        let draw = match self.task.draw(workload, style, turn, &mut self.rng)? {
            Ok(draw) => draw,
            Err(unfit)
                if style == Style::AsGiven
                    && self.task.targets().iter().any(|t| std::ptr::eq(t, workload)) =>
            {
                return Err(
                    invalid!("{} cannot be judged on {}: {unfit}", self.task.name(), workload.name).into()
                );
            }
            Err(_) => return Ok(()),
        };
        let case = format!("{} with {style} inputs", workload.name);
        let share = self.judge_run(workload, plan, &draw, style).map_err(|stop| stop.on(&case))?;
        self.verdict.checks.extend(share.map(|share| Checked { case, error_share: Some(share) }));
        Ok(())
    }

    /// None if the inputs turn out to be beyond what the operator promises.
    fn judge_run(
        &mut self,
        workload: &Workload,
        plan: &StoredPlan,
        draw: &Draw,
        style: Style,
    ) -> Heard<Option<f64>> {
        let (ran, got) = self.run(self.runner_of(plan), workload, draw)?;
        ran.traffic.into_iter().for_each(|line| add_traffic(&mut self.verdict.traffic, line));
        for ((slot, before), after) in
            workload.inputs().zip(&draw.inputs).zip(&got).filter(|((slot, _), _)| slot.access == Access::In)
        {
            if let Some(off) = worst(&files::bytes_of(after)?, &files::bytes_of(before)?, 0.0)? {
                let reason =
                    format!("write to an input: it changed byte {} of `{}`", off.position[0], slot.name);
                return Err(Stop::at(Stage::Fault, reason));
            }
        }
        match (ran.refused, workload.purpose() == Purpose::Refusal) {
            (true, true) => return Ok(Some(0.0)),
            (true, false) => return Err(Stop::at(Stage::Result, "it raised `fault` on valid indices")),
            (false, true) => {
                return Err(Stop::at(
                    Stage::Result,
                    "it took an index outside its tensor without raising `fault`",
                ));
            }
            (false, false) => {}
        }

        // An operator's tolerance is for its own inputs. On harsher ones, its own kernel shows what rounding does.
        let is_own = |workload: &Workload| self.task.edges().iter().any(|edge| edge.name == workload.name);
        let mut allowed = 1.0;
        if let Origin::Case(case) = &workload.origin
            && (style != Style::AsGiven || !is_own(workload))
            && draw.share(workload, &got)? > 1.0
            && case.call.tuned_config(self.judge.gpu()).is_some()
        {
            let (_, ours) = self.run(Runner::Shipped(case.call.description()), workload, draw)?;
            allowed = (2.0 * draw.share(workload, &ours)?).max(1.0);
        }
        allowed.is_finite().then(|| agreement(workload, draw, &got, allowed)).transpose()
    }

    /// A reference would take hours at this size, so Raddle's own kernel stands in for it.
    fn check_with_witness(&mut self, place: usize, plan: &StoredPlan) -> Heard<()> {
        let name = &self.task.targets()[place].name;
        let runner = self.runner_of(plan);
        self.enter(place, 0, runner)
            .and_then(|()| self.sample(place, 0, false))
            .map_err(|stop| stop.on(name))?;
        self.verdict.checks.push(Checked { case: name.clone(), error_share: None });
        // One that is about to be timed can stay.
        if self.task.targets().len() > 1 { self.unload(place) } else { Ok(()) }
    }
}

fn add_traffic(totals: &mut Vec<LineFigures>, line: LineFigures) {
    let Some(total) = totals.iter_mut().find(|total| total.line == line.line) else {
        return totals.push(line);
    };
    total.global_requests += line.global_requests;
    total.sectors += line.sectors;
    total.shared_requests += line.shared_requests;
    total.bank_conflicts += line.bank_conflicts;
}
