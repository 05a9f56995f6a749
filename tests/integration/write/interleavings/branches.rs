//! The same for a table `t`, its branch `b` and a second table `c`, which may be its clone.
//!
//! Afterwards `t` is rewritten and vacuumed, which breaks a branch or clone that nothing protects.

use std::error::Error;

use datafusion_lance::{Dataset, LanceTableProvider};
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::sync::OnceCell;

use super::super::faulty_store::Faulty;
use super::super::scratch::*;
use super::model::Kind::{self, *};
use super::model::{Row, Statement, run_serially};
use super::{Outcome, original, outcome, rows, sample};
use Place::*;
use Step::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Main,
    Branch,
    Other,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    On(Place, Kind, i64),
    CreateBranch,
    DropBranch,
    ShallowClone,
    DeepClone,
}

#[tokio::test]
async fn a_branch_or_clone_is_made_while_its_source_changes() {
    let sequences = [
        vec![On(Main, Overwrite, 2), On(Main, Vacuum, 3)],
        vec![On(Main, DropTable, 2), On(Main, Create, 3)],
    ];
    for fork in [CreateBranch, ShallowClone, DeepClone] {
        for others in &sequences {
            explore(&[], fork, others, 2).await;
        }
        for kind in [Vacuum, DropTable, Optimize] {
            explore(&[], On(Main, kind, 1), &[fork], 1).await;
        }
    }
}

#[tokio::test]
async fn two_statements_take_one_name() {
    let write = On(Main, Insert, 2);
    let others = [write, CreateBranch, On(Branch, Insert, 3)];
    explore(&[], CreateBranch, &others, 3).await;
    explore(&[], CreateBranch, &[DropBranch], 2).await;
    for first in [ShallowClone, DeepClone, On(Other, Create, 1)] {
        for second in [ShallowClone, On(Other, Create, 2)] {
            explore(&[], first, &[write, second, On(Other, Insert, 3)], 2).await;
        }
        explore(&[], first, &[On(Other, DropTable, 2)], 1).await;
    }
}

#[tokio::test]
async fn a_branch_is_written_while_it_or_its_table_changes() {
    let sequences = [
        vec![On(Branch, Delete, 2), On(Branch, Vacuum, 3)],
        vec![On(Main, Overwrite, 2), On(Main, Vacuum, 3)],
        vec![DropBranch, CreateBranch, On(Branch, Insert, 2)],
    ];
    let kinds = [
        Insert,
        Overwrite,
        UpdateByKey,
        Merge,
        FillColumn,
        Optimize,
        CreateIndex,
        Vacuum,
        CreateOrReplace,
    ];
    for kind in kinds {
        for others in &sequences {
            explore(&[CreateBranch], On(Branch, kind, 1), others, 1).await;
        }
    }
}

#[tokio::test]
async fn a_branch_or_clone_is_dropped_and_made_again() {
    let replace_table = [On(Main, DropTable, 2), On(Main, Create, 3)];
    for (make, drop, place) in [
        (CreateBranch, DropBranch, Branch),
        (ShallowClone, On(Other, DropTable, 1), Other),
    ] {
        let again = [make, On(place, Insert, 4)];
        explore(&[make], drop, &again, 2).await;
        explore(&[make], drop, &[replace_table, again].concat(), 2).await;
    }
}

impl Step {
    fn sql(self) -> String {
        match self {
            CreateBranch => "ALTER TABLE t CREATE BRANCH b".to_owned(),
            DropBranch => "ALTER TABLE t DROP BRANCH IF EXISTS b".to_owned(),
            ShallowClone => "CREATE TABLE c SHALLOW CLONE t".to_owned(),
            DeepClone => "CREATE TABLE c DEEP CLONE t".to_owned(),
            On(place, kind, n) => {
                let (name, text) = (
                    ["t", "t.branch_b", "c"][place as usize],
                    Statement(kind, n).sql(),
                );
                let words = text.split(' ').map(|word| match word {
                    "t" => name.to_owned(),
                    "t.id" => format!("{name}.id"),
                    other => other.to_owned(),
                });
                Vec::from_iter(words).join(" ")
            }
        }
    }
}

/// The rows in each place, or `None` where there is no table.
type Contents = [Option<Vec<Row>>; 3];

/// `None` if one of the `steps` cannot run.
fn model(steps: &[Step]) -> Option<Contents> {
    let gone = vec![Statement(DropTable, 0)];
    // What has happened in each place since `t` was as each case finds it.
    let mut histories = [vec![], gone.clone(), gone.clone()];
    let mut is_shallow = false;
    for step in steps {
        let [main, branch, other] =
            (histories.each_ref()).map(|history| matches!(run_serially(history), Ok(Some(_))));
        match *step {
            On(Main, DropTable, _) if branch || other && is_shallow => return None,
            On(Branch, ..) if !branch => return None,
            On(place, kind, n) => {
                is_shallow &= (place, kind) != (Other, Create);
                histories[place as usize].push(Statement(kind, n));
            }
            CreateBranch if main && !branch => histories[1] = histories[0].clone(),
            DropBranch if main => histories[1] = gone.clone(),
            ShallowClone | DeepClone if main && !other => {
                histories[2] = histories[0].clone();
                is_shallow = matches!(step, ShallowClone);
            }
            _ => return None,
        }
    }
    let [main, branch, other] = histories.map(|history| run_serially(&history).ok());
    Some([main?, branch?, other?].map(|table| table.map(|table| table.rows)))
}

/// After `before`, pauses `first` at `samples` of its requests for `others`.
async fn explore(before: &[Step], first: Step, others: &[Step], samples: usize) {
    let choice = std::env::var("INTERLEAVINGS").unwrap_or_default();
    let random = &mut StdRng::seed_from_u64(choice.parse().unwrap_or(0));
    static ORIGINALS: [OnceCell<Faulty>; 2] = [const { OnceCell::const_new() }; 2];
    let stable = others.len() % 2;
    let start = (ORIGINALS[stable]
        .get_or_init(|| original(stable == 1))
        .await)
        .fork();
    for step in before {
        run_all(&start.database().await, &[&step.sql()]).await;
    }
    let alone = start.fork();
    let context = alone.database().await;
    alone.fail(0..0, false);
    run_all(&context, &[&first.sql()]).await;
    let requests = alone.requests();
    let pauses = match choice.as_str() {
        "all" => Vec::from_iter(0..requests.len()),
        _ => sample(&requests, samples, random),
    };
    for pause in pauses {
        if let Err(fault) = Box::pin(interleave(start.fork(), before, first, pause, others)).await {
            let request = &requests[pause];
            panic!("{first:?} paused at {pause} ({request}) for {others:?}: {fault}");
        }
    }
}

async fn interleave(
    store: Faulty,
    before: &[Step],
    first: Step,
    pause: usize,
    others: &[Step],
) -> Result<(), String> {
    let (context, other) = (store.database().await, store.client().database().await);
    let (mut acknowledged, mut errors, text) = (vec![], vec![], first.sql());
    let run_others = async {
        for step in others {
            match sql(&other, &step.sql()).await {
                Ok(_) => acknowledged.push(*step),
                Err(error) => errors.push(format!("{step:?}: {error}")),
            }
        }
    };
    let trigger = move |number, _: &str| number == pause;
    let (result, _) = (store.interleave(trigger, sql(&context, &text), run_others)).await;
    let went = outcome(&result);
    errors.extend(result.err().map(|error| format!("{first:?}: {error}")));

    let mut orders = vec![];
    if went != Outcome::Acknowledged {
        orders.push([before, &acknowledged].concat());
    }
    if matches!(went, Outcome::Acknowledged | Outcome::Unknown) {
        orders.extend((0..=acknowledged.len()).map(|at| {
            let (earlier, later) = acknowledged.split_at(at);
            [before, earlier, &[first], later].concat()
        }));
    }
    let found = stored(&store).await;
    let found = found.map_err(|error| format!("{error}, after {errors:?}"))?;
    match (orders.iter()).any(|order| model(order).as_ref() == Some(&found)) {
        true => Ok(()),
        false => Err(format!("no order gives {found:?}, after {errors:?}")),
    }
}

/// What Lance reads, once `t` has let go of all the files that it can.
async fn stored(store: &Faulty) -> Result<Contents, Box<dyn Error>> {
    let (context, mut found) = (store.client().database().await, Contents::default());
    for (name, place) in [("t", Main), ("c", Other)] {
        if !context.table_exist(name)? {
            continue;
        }
        let provider = context.table_provider(name).await?;
        let provider = provider.downcast_ref::<LanceTableProvider>().unwrap();
        let dataset = provider.dataset().await?;
        found[place as usize] = Some(read(&dataset).await?);
        if place == Main {
            sql(&context, &On(Main, Overwrite, 9).sql()).await?;
            sql(&context, &On(Main, Vacuum, 9).sql()).await?;
            if !dataset.list_branches().await?.is_empty() {
                found[1] = Some(read(&dataset.checkout_branch("b").await?).await?);
            }
        }
    }
    Ok(found)
}

async fn read(dataset: &Dataset) -> Result<Vec<Row>, Box<dyn Error>> {
    dataset.validate().await?;
    let all = rows(dataset, None).await?;
    match rows(dataset, Some("id > -1000")).await? == all {
        true => Ok(all),
        false => Err("the index is wrong".into()),
    }
}
