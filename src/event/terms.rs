//! Events of a named PMU, such as `cpu/event=0x3c,umask=1/` and `power/energy-pkg/`. sysfs says
//! which bits of the attr each term fills, and which terms each alias stands for.

use std::fs;
use std::path::{Path, PathBuf};

use super::{names, pmu};
use crate::cpu::CpuSet;
use crate::error::Result;

const CONFIGS: [&str; 3] = ["config", "config1", "config2"];

/// What a PMU and its terms select.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Selection {
    pub kind: u32,
    pub configs: [u64; 3],
    /// The value of the term `name`.
    pub name: Option<String>,
    /// The only CPUs on which it is to be opened.
    pub cpus: Option<CpuSet>,
    /// Whether it counts for a whole package, and cannot follow a task.
    pub is_uncore: bool,
    /// The bits of the factor that turns a count into `unit`.
    pub scale: Option<u64>,
    pub unit: String,
}

pub(super) struct Pmu {
    pub name: String,
    folder: PathBuf,
}

fn entries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .map(|e| e.file_name().display().to_string())
        .collect();
    names.sort_unstable();
    names
}

impl Pmu {
    pub(super) fn all(root: &Path) -> impl Iterator<Item = Self> {
        entries(root).into_iter().map(|name| Self {
            folder: root.join(&name),
            name,
        })
    }

    /// The PMU with this name, or else its numbered instances: `imc` finds `uncore_imc_0`.
    pub(super) fn find(root: &Path, wanted: &str) -> Result<Vec<Self>> {
        let is_instance = |pmu: &Self| {
            let stem = pmu.name.trim_end_matches(|c: char| c.is_ascii_digit());
            let stem = stem.trim_end_matches('_');
            [Some(stem), stem.strip_prefix("uncore_")].contains(&Some(wanted))
        };
        let (exact, others): (Vec<_>, Vec<_>) = Self::all(root).partition(|pmu| pmu.name == wanted);
        if !exact.is_empty() {
            return Ok(exact);
        }
        let found: Vec<_> = others.into_iter().filter(is_instance).collect();
        let known = entries(root).join(", ");
        ensure!(
            !found.is_empty(),
            "there is no PMU {wanted:?}, only {known}"
        );
        Ok(found)
    }

    fn read(&self, file: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join(file)).ok()?;
        Some(text.trim().to_owned())
    }

    pub(super) fn aliases(&self) -> Vec<String> {
        let mut names = entries(&self.folder.join("events"));
        // Such as `energy-pkg.unit`.
        names.retain(|name| !name.contains('.'));
        names
    }

    pub(super) fn alias(&self, wanted: &str) -> Option<String> {
        (self.aliases().into_iter()).find(|name| name.eq_ignore_ascii_case(wanted))
    }

    pub(super) fn select(&self, terms: &str) -> Result<Selection> {
        let Some(kind) = pmu::type_of(&self.folder) else {
            bail!("the PMU {} has no type", self.name);
        };
        let (package, cores) = (self.read("cpumask"), self.read("cpus"));
        let mut selection = Selection {
            kind,
            is_uncore: package.is_some(),
            cpus: package.or(cores).map(|list| list.parse()).transpose()?,
            ..Selection::default()
        };
        let (mut given, mut implied) = (Vec::new(), String::new());
        for term in terms.split(',').map(str::trim).filter(|t| !t.is_empty()) {
            let Some(alias) = self.alias(term) else {
                given.push(term);
                continue;
            };
            ensure!(implied.is_empty(), "{terms:?} names two events");
            let about = |suffix| self.read(&format!("events/{alias}{suffix}"));
            implied = about("").unwrap_or_default();
            selection.scale = about(".scale").and_then(|n| n.parse().ok().map(f64::to_bits));
            selection.unit = about(".unit").unwrap_or_default();
        }
        // The user's terms come last, and so win.
        for term in implied.split_terminator(',').chain(given.iter().copied()) {
            let (key, value) = term.split_once('=').unwrap_or((term, "1"));
            let (key, value) = (key.trim(), value.trim());
            if value == "?" {
                let is_given = given.iter().any(|own| own.starts_with(&format!("{key}=")));
                ensure!(is_given, "{terms:?} needs a value for {key}");
            } else {
                self.apply(key, value, &mut selection)?;
            }
        }
        Ok(selection)
    }

    fn apply(&self, key: &str, value: &str, selection: &mut Selection) -> Result<()> {
        if key == "name" {
            selection.name = Some(value.trim_matches('\'').to_owned());
            return Ok(());
        }
        let whole = CONFIGS.contains(&key).then(|| format!("{key}:0-63"));
        let Some(format) = self.read(&format!("format/{key}")).or(whole) else {
            return self.apply_event(key, selection);
        };
        let number = match value.to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => value.parse(),
        };
        let Ok(mut number) = number else {
            bail!("{key} takes a number, not {value:?}");
        };
        let (word, bits) = format.split_once(':').unwrap_or_default();
        let Some(word) = CONFIGS.iter().position(|name| *name == word) else {
            bail!("the term {key} lies in {word}, which is not supported");
        };
        // Its bits are listed as CPUs are.
        let bits: CpuSet = bits.parse()?;
        for bit in bits.iter().map(|bit| bit.get() % 64) {
            selection.configs[word] = selection.configs[word] & !(1 << bit) | (number & 1) << bit;
            number >>= 1;
        }
        let width = bits.count().get();
        ensure!(
            number == 0,
            "{value} does not fit the {width} bits of {key}"
        );
        Ok(())
    }

    /// A core's PMU also takes the generic names, and `rNNN`.
    fn apply_event(&self, name: &str, selection: &mut Selection) -> Result<()> {
        use perf_event_open_sys::bindings as abi;
        let is_core = self.name == "cpu" || self.read("cpus").is_some();
        match names::lookup(name) {
            Some((abi::PERF_TYPE_RAW, config)) => selection.configs[0] = config,
            Some((kind, config)) if kind == selection.kind => selection.configs[0] = config,
            Some((kind @ (abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE), config))
                if is_core =>
            {
                let is_hybrid = !pmu::CorePmu::hybrid(&self.folder.with_file_name("")).is_empty();
                let own = u64::from(selection.kind * u32::from(is_hybrid));
                (selection.kind, selection.configs[0]) =
                    (kind, config | own << abi::PERF_PMU_TYPE_SHIFT);
            }
            _ => {
                let terms = entries(&self.folder.join("format"));
                let hint = names::suggestion(name, self.aliases().into_iter()).unwrap_or_default();
                let terms = [terms.join(", "), CONFIGS.join(", ")].join(", ");
                let terms = terms.trim_start_matches(", ");
                bail!(
                    "{} has no event or term {name:?} (its terms are {terms} and name){hint}",
                    self.name
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    /// The files have the form of Documentation/ABI/testing/sysfs-bus-event_source-devices-*.
    fn select(pmu: &str, terms: &str) -> Result<Vec<Selection>> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("cpu/type", "4"),
            ("cpu/format/event", "config:0-7,32-35"),
            ("cpu/format/umask", "config:8-15"),
            ("cpu/format/inv", "config:23"),
            ("cpu/format/ldlat", "config1:0-15"),
            ("cpu/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
            ("cpu/events/any-mask", "event=2,umask=?"),
            ("uncore_imc_0/type", "12"),
            ("uncore_imc_0/cpumask", "0,8"),
            ("uncore_imc_0/events/reads", "config=4"),
            ("uncore_imc_0/events/reads.scale", "6.103515625e-5"),
            ("uncore_imc_0/events/reads.unit", "MiB"),
            ("uncore_imc_1/type", "13"),
            ("uncore_imc_1/events/reads", "config=4"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.with_file_name("")).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let pmus = Pmu::find(root.path(), pmu)?;
        pmus.iter().map(|pmu| pmu.select(terms)).collect()
    }

    #[rstest]
    #[case("event=0x3c, umask=1,inv", 4, [0x80_013c, 0, 0])]
    #[case("event=0x1C2", 4, [0x1_0000_00c2, 0, 0])]
    #[case("mem-loads", 4, [0x1cd, 3, 0])]
    #[case("ldlat=30,Mem-Loads", 4, [0x1cd, 30, 0])]
    #[case("any-mask,umask=7", 4, [0x702, 0, 0])]
    #[case("r1a8,config2=5", 4, [0x1a8, 0, 5])]
    #[case("instructions", 0, [1, 0, 0])]
    fn terms_fill_their_bits(#[case] terms: &str, #[case] kind: u32, #[case] configs: [u64; 3]) {
        let found = &select("cpu", terms).unwrap()[0];
        assert_eq!((found.kind, found.configs), (kind, configs));
    }

    #[test]
    fn an_uncore_alias_has_its_unit_and_cpus_in_each_instance() {
        let found = select("imc", "reads").unwrap();
        assert_eq!([found[0].kind, found[1].kind], [12, 13]);
        assert_eq!(found[0].cpus, "0,8".parse().ok());
        let scale = Some((64.0 / 1_048_576.0_f64).to_bits());
        assert_eq!((found[0].scale, &*found[0].unit), (scale, "MiB"));
    }

    #[rstest]
    #[case("cpu", "umask=256", "does not fit the 8 bits of umask")]
    #[case("cpu", "any-mask", "needs a value for umask")]
    #[case("cpu", "event=x", "takes a number")]
    #[case("cpu", "mem-lods", "did you mean mem-loads?")]
    #[case("cpu", "period=5", "no event or term \"period\"")]
    #[case("gpu", "", "no PMU \"gpu\", only cpu, uncore_imc_0")]
    fn refusals(#[case] pmu: &str, #[case] terms: &str, #[case] cause: &str) {
        let message = select(pmu, terms).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
