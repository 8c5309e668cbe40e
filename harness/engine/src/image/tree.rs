//! Several payloads as one file system, for an archive or a disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::payload::{Content, Item, Payload, follow};

/// Each item with its owner, after its folder and behind no link.
#[derive(Default)]
pub struct Tree(pub BTreeMap<PathBuf, (Item, u32)>);

impl Tree {
    /// Lays each payload over those before it, with the result that sending them would have.
    pub fn of(layers: &[(&Payload, u32)]) -> Result<Self> {
        let mut tree = Self::default();
        for &(payload, owner) in layers {
            for (path, item) in &payload.items {
                tree.add(path, item, owner)
                    .with_context(|| format!("copying to {}", path.display()))?;
            }
        }
        Ok(tree)
    }

    fn add(&mut self, path: &Path, item: &Item, owner: u32) -> Result<()> {
        let is_folder = |tree: &Self, path: &Path| {
            path.parent().is_none()
                || matches!(
                    tree.0.get(path),
                    Some((
                        Item {
                            content: Content::Folder,
                            ..
                        },
                        _
                    ))
                )
        };
        let followed = self.follow(path)?;
        if is_folder(self, &followed) {
            ensure!(item.host().is_none(), "a folder is there");
            return Ok(());
        }
        let place = match (&item.content, path.parent().zip(path.file_name())) {
            (Content::Folder, _) | (_, None) => followed,
            (_, Some((folder, name))) => self.follow(folder)?.join(name),
        };
        for folder in place.ancestors().skip(1) {
            if is_folder(self, folder) {
                break;
            }
            self.0.insert(folder.into(), (Item::FOLDER, owner));
        }
        self.0.insert(place, (item.clone(), owner));
        Ok(())
    }

    fn follow(&self, path: &Path) -> Result<PathBuf> {
        follow(path, 0, &|path| self.0.get(path).map(|(item, _)| item))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_later_file_follows_earlier_links_and_its_new_folders_are_its_owners() {
        let folder = tempfile::tempdir().unwrap();
        let (root, file) = (folder.path().join("root"), folder.path().join("file"));
        fs::create_dir_all(root.join("usr/bin")).unwrap();
        fs::write(&file, "").unwrap();
        for (link, target) in [
            ("bin", "usr/bin"),
            ("usr/bin/sh", "bash"),
            ("usr/here", "/usr/../bin"),
        ] {
            symlink(target, root.join(link)).unwrap();
        }
        let mut own = Payload::default();
        for guest in ["/bin/sh", "/usr/here/new/file"] {
            own.add(&file, guest.as_ref()).unwrap();
        }
        let tree = Tree::of(&[(&Payload::of_tree(&root).unwrap(), 0), (&own, 7)]).unwrap();
        let owned = tree.0.iter().filter(|(_, (_, owner))| *owner == 7);
        let owned: Vec<_> = owned
            .map(|(path, (item, _))| (path.to_str().unwrap(), item.host().is_some()))
            .collect();
        assert_eq!(
            owned,
            [
                ("/usr/bin/new", false),
                ("/usr/bin/new/file", true),
                ("/usr/bin/sh", true)
            ]
        );
    }
}
