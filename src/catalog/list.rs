//! Adds the stored schemas and the attached catalogs to a session's own.
//!
//! DataFusion has no way to remove a catalog, and its wrappers do not pass on the removal of a
//! schema. So these are never registered with it: a wrapper around its list serves them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, SchemaProvider,
};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use parking_lot::Mutex;

use super::{LanceSchema, shared};

/// The stored catalog behind one of the session's.
#[derive(Debug)]
struct Mount {
    root: Weak<LanceSchema>,
    /// Holds the root, if the catalog is attached. Otherwise the session's own catalog does.
    attached: Option<Arc<dyn CatalogProvider>>,
}

/// By the name of the catalog.
#[derive(Debug, Default)]
struct Mounts(Mutex<BTreeMap<String, Mount>>);

impl Mounts {
    fn root(&self, catalog: &str) -> Option<Arc<LanceSchema>> {
        self.0.lock().get(catalog)?.root.upgrade()
    }

    fn attached(&self, catalog: &str) -> Option<Arc<dyn CatalogProvider>> {
        self.0.lock().get(catalog)?.attached.clone()
    }

    /// A stored schema of `catalog`, or else the root of the catalog that is attached as `name`.
    fn schema(&self, catalog: &str, name: &str) -> Option<Arc<LanceSchema>> {
        let stored = self.root(catalog).and_then(|root| root.child(name));
        stored.or_else(|| self.attached(name).and_then(|_| self.root(name)))
    }
}

#[derive(Debug)]
pub(super) struct Catalogs {
    inner: Arc<dyn CatalogProviderList>,
    mounts: Arc<Mounts>,
}

/// Wraps the session's list of catalogs, unless that has been done.
pub(crate) fn install(state: &mut SessionState) {
    let shared = shared(state);
    let mut known = shared.catalogs.lock();
    if known.strong_count() == 0 {
        let catalogs = Arc::new(Catalogs {
            inner: Arc::clone(state.catalog_list()),
            mounts: Arc::default(),
        });
        *known = Arc::downgrade(&catalogs);
        state.register_catalog_list(catalogs);
    }
}

pub(super) fn catalogs(state: &SessionState) -> Option<Arc<Catalogs>> {
    shared(state).catalogs.lock().upgrade()
}

fn installed(state: &SessionState) -> Result<Arc<Catalogs>> {
    catalogs(state).ok_or_else(|| plan_datafusion_err!("the session needs `install_lance()`"))
}

/// Gives the schemas below `root` to the session's catalog in which it is registered.
pub(super) fn mount_root(state: &SessionState, root: &Arc<LanceSchema>) -> Result<()> {
    let catalogs = installed(state)?;
    let (name, root) = (root.catalog_name().to_owned(), Arc::downgrade(root));
    let attached = catalogs.mounts.attached(&name);
    let mount = Mount { root, attached };
    catalogs.mounts.0.lock().insert(name, mount);
    Ok(())
}

/// Makes `root` and the schemas below it a new catalog.
pub(super) fn attach_root(state: &SessionState, root: &Arc<LanceSchema>) -> Result<()> {
    let own = MemoryCatalogProvider::new();
    own.register_schema(root.name(), root.clone())?;
    let mount = Mount {
        root: Arc::downgrade(root),
        attached: Some(Arc::new(own)),
    };
    let (catalogs, name) = (installed(state)?, root.catalog_name().to_owned());
    shared(state).remember(root);
    catalogs.mounts.0.lock().insert(name, mount);
    Ok(())
}

pub(crate) fn is_attached(state: &SessionState, name: &str) -> bool {
    catalogs(state).is_some_and(|catalogs| catalogs.mounts.attached(name).is_some())
}

pub(crate) fn detach(state: &SessionState, name: &str) -> Result<()> {
    if !is_attached(state, name) {
        return plan_err!("nothing is attached as '{name}'");
    }
    if state.config_options().catalog.default_catalog == name {
        return plan_err!("'{name}' is the default catalog; SET another before DETACH");
    }
    installed(state)?.mounts.0.lock().remove(name);
    let shared = shared(state);
    (shared.schemas.lock()).retain(|(catalog, _), _| catalog != name);
    Ok(())
}

impl Catalogs {
    fn own(&self, name: &str) -> Option<Arc<dyn CatalogProvider>> {
        (self.mounts.attached(name)).or_else(|| self.inner.catalog(name))
    }

    /// Whether the session has a schema of its own by that name, which hides a stored one.
    pub(super) fn is_hidden(&self, catalog: &str, schema: &str) -> bool {
        schema == "information_schema"
            || (self.own(catalog)).is_none_or(|own| own.schema(schema).is_some())
    }

    /// The root of the stored catalog in which `catalog` keeps its schemas.
    pub(super) fn root(&self, catalog: &str) -> Option<Arc<LanceSchema>> {
        self.mounts.root(catalog)
    }

    pub(super) fn roots(&self) -> Vec<Arc<LanceSchema>> {
        let mounts = self.mounts.0.lock();
        (mounts.values().filter_map(|mount| mount.root.upgrade())).collect()
    }

    pub(super) fn stored_schema(&self, catalog: &str, name: &str) -> Option<Arc<LanceSchema>> {
        let stored = self.mounts.schema(catalog, name);
        stored.filter(|_| !self.is_hidden(catalog, name))
    }
}

impl CatalogProviderList for Catalogs {
    fn register_catalog(
        &self,
        name: String,
        catalog: Arc<dyn CatalogProvider>,
    ) -> Option<Arc<dyn CatalogProvider>> {
        let attached = self.mounts.attached(&name);
        if attached.is_some() {
            self.mounts.0.lock().remove(&name);
        }
        self.inner.register_catalog(name, catalog).or(attached)
    }

    fn catalog_names(&self) -> Vec<String> {
        let mut names = BTreeSet::from_iter(self.inner.catalog_names());
        let mounts = self.mounts.0.lock();
        let attached = mounts.iter().filter(|(_, mount)| mount.attached.is_some());
        names.extend(attached.map(|(name, _)| name.clone()));
        names.into_iter().collect()
    }

    fn catalog(&self, name: &str) -> Option<Arc<dyn CatalogProvider>> {
        let own = self.own(name)?;
        let has_more = (self.mounts.0.lock().iter())
            .any(|(catalog, mount)| catalog == name || mount.attached.is_some());
        Some(match has_more {
            true => Arc::new(WithStored {
                own,
                name: name.to_owned(),
                mounts: Arc::clone(&self.mounts),
            }),
            false => own,
        })
    }
}

#[derive(Debug)]
struct WithStored {
    own: Arc<dyn CatalogProvider>,
    name: String,
    mounts: Arc<Mounts>,
}

impl CatalogProvider for WithStored {
    fn schema_names(&self) -> Vec<String> {
        let mut names = BTreeSet::from_iter(self.own.schema_names());
        let stored = self.mounts.root(&self.name).map(|root| root.children());
        names.extend(
            stored
                .iter()
                .flatten()
                .map(|schema| schema.name().to_owned()),
        );
        names.into_iter().collect()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        let stored = || {
            self.mounts
                .schema(&self.name, name)
                .map(|schema| schema as _)
        };
        self.own.schema(name).or_else(stored)
    }

    fn register_schema(
        &self,
        name: &str,
        schema: Arc<dyn SchemaProvider>,
    ) -> Result<Option<Arc<dyn SchemaProvider>>> {
        self.own.register_schema(name, schema)
    }

    fn deregister_schema(
        &self,
        name: &str,
        cascade: bool,
    ) -> Result<Option<Arc<dyn SchemaProvider>>> {
        if self.own.schema(name).is_none() && self.mounts.schema(&self.name, name).is_some() {
            return plan_err!("schema '{name}' is stored: run DROP SCHEMA through `lance_sql`");
        }
        self.own.deregister_schema(name, cascade)
    }
}
