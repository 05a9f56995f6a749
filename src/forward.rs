//! Implements methods of DataFusion's async traits without the compile time of `#[async_trait]`.
//!
//! That attribute adds `where` clauses, under which rustc proves afresh for every method that
//! `Expr`, `LogicalPlan` and the SQL syntax tree are `Send`: about five seconds each. Here the
//! future is boxed in a function without such clauses, so the proof is made once.

/// `forward_async!(Type::inherent as method<'a>(argument: &'a str) -> Output)` implements the
/// trait's `method` by calling `async fn inherent(&self, ..)`. Each reference needs its own lifetime.
macro_rules! forward_async {
    ($owner:ident::$target:ident as $method:ident$(<$($life:lifetime),+>)?($($arg:ident: $type:ty),* $(,)?) -> $output:ty) => {
        fn $method<'this, $($($life,)+)? 'future>(
            &'this self,
            $($arg: $type),*
        ) -> ::futures::future::BoxFuture<'future, $output>
        where
            'this: 'future,
            $($($life: 'future,)+)?
            Self: 'future,
        {
            fn boxed<'this, $($($life,)+)? 'future>(
                // Implies what the `where` clauses above say.
                _: ::std::marker::PhantomData<&'future (&'this (), $($(&$life (),)+)?)>,
                this: &'this $owner,
                $($arg: $type),*
            ) -> ::futures::future::BoxFuture<'future, $output> {
                Box::pin(this.$target($($arg),*))
            }
            boxed(::std::marker::PhantomData, self, $($arg),*)
        }
    };
}

pub(crate) use forward_async;
