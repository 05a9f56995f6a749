//! `octet_length`, which in DataFusion 54 takes only text.

use arrow::compute::kernels::length::length;
use arrow::datatypes::DataType;
use datafusion::common::types::logical_string;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    Coercion, ColumnarValue, Expr, ExpressionPlacement, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TypeSignature, TypeSignatureClass, Volatility,
};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct OctetLength {
    signature: Signature,
    /// The optimizer moves such a call down to its scan, which knows the size of a blob.
    may_be_of_blob: bool,
}

impl OctetLength {
    pub(super) fn new() -> Self {
        let classes = [
            TypeSignatureClass::Native(logical_string()),
            TypeSignatureClass::Binary,
        ];
        let forms = classes.map(|class| TypeSignature::Coercible(vec![Coercion::new_exact(class)]));
        Self {
            signature: Signature::one_of(forms.into(), Volatility::Immutable),
            may_be_of_blob: false,
        }
    }
}

impl ScalarUDFImpl for OctetLength {
    fn name(&self) -> &str {
        "octet_length"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    /// As from Arrow's kernel. An executor of a cluster runs that too, through DataFusion's function.
    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(match take_function_args(self.name(), given)? {
            [DataType::LargeUtf8 | DataType::LargeBinary] => DataType::Int64,
            _ => DataType::Int32,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(match take_function_args(self.name(), &call.args)? {
            [null] if null.data_type().is_null() => ColumnarValue::Scalar(ScalarValue::Int32(None)),
            [ColumnarValue::Array(values)] => ColumnarValue::Array(length(values)?),
            [ColumnarValue::Scalar(value)] => {
                let lengths = length(&value.to_array()?)?;
                ColumnarValue::Scalar(ScalarValue::try_from_array(&lengths, 0)?)
            }
        })
    }

    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        if let [column @ Expr::Column(_)] = args.as_slice()
            && !self.may_be_of_blob
            && matches!(context.get_data_type(column), Ok(DataType::LargeBinary))
        {
            let of_blob = ScalarUDF::from(Self {
                may_be_of_blob: true,
                ..Self::new()
            });
            return Ok(ExprSimplifyResult::Simplified(of_blob.call(args)));
        }
        Ok(ExprSimplifyResult::Original(args))
    }

    fn placement(&self, args: &[ExpressionPlacement]) -> ExpressionPlacement {
        match args {
            [ExpressionPlacement::Column] if self.may_be_of_blob => {
                ExpressionPlacement::MoveTowardsLeafNodes
            }
            _ => ExpressionPlacement::KeepInPlace,
        }
    }
}
