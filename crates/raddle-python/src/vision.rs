//! The detector. `python/raddle/vision.py` checks the arrays.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use raddle::vision::{self, Error, Picture};
use raddle_core::{DType, Device, Spec, Tensor};

use crate::error::{message, of_device};
use crate::held::{Held, detached};

/// A file, or a width, a height and RGB bytes.
#[derive(FromPyObject)]
enum Source {
    Pixels((u32, u32, Vec<u8>)),
    File(PathBuf),
}

impl Source {
    fn picture(self) -> vision::Result<Picture> {
        match self {
            Self::Pixels((width, height, bytes)) => Picture::from_rgb(width, height, bytes),
            Self::File(path) => Picture::open(path),
        }
    }
}

fn of_vision(error: Error) -> PyErr {
    match error {
        Error::Device(error) => of_device(error),
        Error::Picture { .. } => PyOSError::new_err(error.to_string()),
        other => PyValueError::new_err(message(&other)),
    }
}

/// A class, its name, a score and corners.
type Found = (usize, String, f32, [f32; 4]);

/// Calls from several threads take turns.
#[pyclass(frozen)]
pub struct Detector {
    detector: Mutex<vision::Detector>,
    device: Device,
    size: usize,
    #[pyo3(get)]
    labels: Vec<String>,
}

impl Detector {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        other: Device,
        work: impl FnOnce(&mut vision::Detector) -> vision::Result<T> + Send,
    ) -> PyResult<T> {
        let detector = &mut *self.detector.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        detached(py, &[self.device.clone(), other], || Ok(work(detector)))?.map_err(of_vision)
    }
}

#[pymethods]
impl Detector {
    #[new]
    fn new(py: Python<'_>, model: &str, device: &str, size: usize) -> PyResult<Self> {
        let opened = py.detach(|| crate::call::device(device))?;
        let load = || Ok(vision::Detector::load_on(model, opened.clone(), size));
        let detector = detached(py, std::slice::from_ref(&opened), load)?.map_err(of_vision)?;
        Ok(Self {
            device: detector.device(),
            size,
            labels: detector.labels().into(),
            detector: detector.into(),
        })
    }

    fn detect(&self, py: Python<'_>, source: Source, threshold: f32) -> PyResult<Vec<Found>> {
        let found = self.with(py, Device::Cpu, |detector| detector.detect(&source.picture()?, threshold))?;
        Ok(found.into_iter().map(|it| (it.class_id, it.label, it.score, it.corners)).collect())
    }

    fn normalize(&self, py: Python<'_>, source: Source, result: &Held) -> PyResult<()> {
        let result = result.writable()?;
        self.with(py, result.device(), |detector| Ok(copy(&detector.normalize(&source.picture()?)?, result)?))
    }

    /// The shapes of the three streams, the logits and the boxes.
    fn shapes(&self, py: Python<'_>) -> PyResult<Vec<Vec<usize>>> {
        self.with(py, Device::Cpu, |detector| {
            Ok(detector.outputs().iter().map(|it| it.spec().shape().into()).collect())
        })
    }

    /// Fills `results` with the outputs from number `first` on.
    fn run(&self, py: Python<'_>, normalized: &Held, first: usize, results: Vec<Py<Held>>) -> PyResult<()> {
        let results = results.iter().map(|result| result.get().writable()).collect::<PyResult<Vec<_>>>()?;
        self.with(py, normalized.tensor.device(), |detector| {
            let outputs = detector
                .run(&normalized.tensor.view(0, Spec::new(DType::F32, [3, self.size, self.size]))?)?;
            let mut pairs = outputs.iter().skip(first).zip(results);
            pairs.try_for_each(|(output, result)| result.copy_from(&output.span()))?;
            Ok([normalized.tensor.device(), detector.device()].iter().try_for_each(Device::synchronize)?)
        })
    }
}

fn copy(source: &Tensor, row: &Tensor) -> raddle_core::Result<()> {
    row.copy_from(&source.span()).and_then(|()| row.device().synchronize())
}
